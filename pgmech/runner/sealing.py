"""Checks a spec's plugins on first use, and writes into it what they gave."""

from dataclasses import replace

from pgmech.data import digest_of, named_examples, task_of
from pgmech.errors import PluginError, UsageError
from pgmech.plugins.seal import Seal
from pgmech.spec import Spec
from pgmech.thresholds import Thresholds
from pgmech.training.memory import check_memory


def with_code(spec: Spec) -> Spec:
    """The spec with its plugins' digests and shape. The paper's task and models need none."""
    if spec.is_released:
        return spec
    task = task_of(spec)
    digests = task.plugin.digest(), spec.plugin("model").digest()
    task.check()
    try:
        with task.plugin.blamed():
            levels = Thresholds.given(task.task.reach, task.task.fall).for_a_key()
    except UsageError as error:
        raise PluginError(f"In the task {spec.task}, `reach` and `fall` don't fit. {error}") from error
    return replace(spec, seal=Seal(*digests, task.shape(), levels.reach, levels.fall))


def with_data(spec: Spec) -> Spec:
    """The result of `with_code`, with the digests of its training set and evaluation set too."""
    if not spec.seal:
        return spec
    check_memory(spec)
    data = tuple(digest_of(spec, named_examples(spec, name)) for name in ("train", "eval"))
    return replace(spec, seal=replace(spec.seal, data=data))

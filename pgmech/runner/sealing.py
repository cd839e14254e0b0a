"""Checks a spec's plugins on first use, and writes into it what they gave."""

from dataclasses import replace

from pgmech.data import digest_of, named_examples, task_of
from pgmech.errors import PluginError, UsageError
from pgmech.plugins.once import once_a_command
from pgmech.plugins.seal import Behaviour, Seal
from pgmech.spec import Spec, forget_tasks
from pgmech.tasks.sketches import sketch_of_data, sketch_of_groups
from pgmech.thresholds import Thresholds
from pgmech.training.memory import check_memory


def with_code(spec: Spec) -> Spec:
    """The spec with its plugins' digests, shape and behaviour. The paper's task and models need none."""
    if spec.is_released:
        return spec
    if not spec.plugin("task").is_built_in:
        once_a_command("tasks", forget_tasks)
    task = task_of(spec)
    digests, released = zip(task.plugin.digests(), spec.plugin("model").digests(), strict=True)
    task.check()
    try:
        with task.plugin.blamed():
            levels = Thresholds.given(task.task.reach, task.task.fall).for_a_key()
    except UsageError as error:
        raise PluginError(f"In the task {spec.task}, `reach` and `fall` don't fit. {error}") from error
    seal = Seal(digests[0], digests[1], task.shape(), levels.reach, levels.fall)
    seal = replace(seal, released_code=() if released == digests else released)
    behaviour = _behaviour(replace(spec, seal=seal)) if seal.has_own_model else None
    return replace(spec, seal=replace(seal, behaviour=behaviour))


def _behaviour(spec: Spec) -> Behaviour:
    from pgmech.models import behaviour_of  # Only a user's model needs torch.

    plugins = [(spec.plugin(kind), repr(spec.options_of(kind))) for kind in ("task", "model")]
    return once_a_command(("behaviour", *plugins, spec.dtype), lambda: behaviour_of(spec, for_storing=True))


def with_data(spec: Spec) -> Spec:
    """The result of `with_code`, with the digests and sketches of its training set and evaluation set too."""
    if not spec.seal:
        return spec
    check_memory(spec)
    task, sets = task_of(spec), [named_examples(spec, name) for name in ("train", "eval")]
    seal = replace(spec.seal, data=tuple(digest_of(spec, examples) for examples in sets))
    if seal.has_own_task:
        sketches = *(sketch_of_data(task, examples) for examples in sets), sketch_of_groups(task, sets[1])
        seal = replace(seal, sketches=sketches)
    return replace(spec, seal=seal)

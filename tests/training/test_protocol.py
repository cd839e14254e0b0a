"""A seed gives the data, initial weights and minibatch order that stock torch gives."""

import numpy as np
import pytest
import torch
from stock import stock_batch, stock_model

from pgmech.data import named_inputs, training_set, unseen
from pgmech.errors import UsageError
from pgmech.models.build import build_model, weight_shapes
from pgmech.models.flat import flat_weights
from pgmech.spec import Spec
from pgmech.streams import Stream
from pgmech.tasks.prefix_parity import PrefixParity


@pytest.mark.parametrize("seed", [0, 8, 2**32 - 1])
def test_streams_equal_torch(seed):
    stream, generator = Stream(seed), torch.Generator().manual_seed(seed)
    for count in (1, 2, 7, 1280):
        assert stream.permutation(count).tolist() == torch.randperm(count, generator=generator).tolist()
        assert (
            stream.integers(count, 50).tolist() == torch.randint(count, (50,), generator=generator).tolist()
        )
        assert stream.bits(count).tolist() == torch.randint(2, (count,), generator=generator).tolist()


def test_the_papers_sets():
    spec = Spec()
    task = spec.problem
    assert task.index(training_set(spec))[:5].tolist() == [1326, 237, 1943, 1277, 1913]
    assert task.index(named_inputs(spec, "eval"))[:5].tolist() == [1527, 1617, 252, 1542, 904]
    assert len(np.unique(task.index(training_set(spec)))) == 963
    assert len(named_inputs(spec, "heldout")) == 1085
    assert len(named_inputs(Spec(train_size=64), "heldout")) == 1984
    assert task.index(task.cube()).tolist() == list(range(2048))


@pytest.mark.parametrize("length", [2, 3, 12, 33, 64])
def test_targets_and_encoding(length):
    task = PrefixParity(length)
    inputs = task.draws(40, length)
    x, y = stock_batch(inputs)
    np.testing.assert_array_equal(task.encode(inputs), x)
    np.testing.assert_array_equal(task.targets(inputs), y)
    np.testing.assert_array_equal(task.truth(inputs), 1 - 2 * y)
    np.testing.assert_array_equal(inputs.astype(int) @ task.dependence.T % 2, y)
    np.testing.assert_array_equal(task.inputs_of(task.truth(inputs)), inputs)
    assert task.index(inputs).tolist() == [sum(int(b) << i for i, b in enumerate(row)) for row in inputs]


def test_long_strings_are_sampled_not_listed():
    spec = Spec(length=64, data_seed=777, train_size=100)
    heldout = named_inputs(spec, "heldout")
    assert len(heldout) == 4096 - 100
    assert unseen(spec, heldout).all()
    with pytest.raises(UsageError, match="too many inputs"):
        named_inputs(spec, "all")


def test_disjoint_split():
    spec = Spec(split="disjoint:512", train_size=768, data_seed=3, eval_inputs="test")
    order = torch.randperm(2048, generator=torch.Generator().manual_seed(3)).tolist()
    assert spec.problem.index(named_inputs(spec, "eval")).tolist() == order[:512]
    assert spec.problem.index(training_set(spec)).tolist() == order[512:1280]


@pytest.mark.parametrize("spec", [Spec(init_seed=7), Spec(length=3, width=6, heads=3, ffn=5, depth=2)])
def test_transformer_equals_stock(spec):
    ours, stock = build_model(spec), stock_model(spec)
    assert weight_shapes(spec) == {name: value.shape for name, value in stock.state_dict().items()}
    np.testing.assert_array_equal(flat_weights(ours), flat_weights(stock))
    x, _ = stock_batch(training_set(spec)[:20], torch.float64)
    torch.testing.assert_close(ours.double()(x), stock.double()(x), rtol=1e-12, atol=1e-12)


def test_parameter_counts():
    assert flat_weights(build_model(Spec())).size == 26_529
    assert flat_weights(build_model(Spec(model="cnn", depth=16))).size == 13_185


def test_building_a_model_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    build_model(Spec())
    assert torch.equal(before, torch.get_rng_state())

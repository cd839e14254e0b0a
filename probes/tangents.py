"""Layers that carry their own second derivatives (Pearlmutter's method), with the inputs on the last axis.

A layer is made from its input x, and holds its `output`. Three passes follow, each over all the layers:

- `backward(g)` takes the loss's gradient at the output to that at the input. It runs once.
- `push(dx)` takes the input's change to the output's, as the weights move along a direction.
- `pull(dg)` takes the change of the gradient at the output to that at the input.

These passes are limited by memory traffic, so they work in place where they can. The gradient that a
`Normalization` pulls, and the change that `SelfAttention` pushes, are overwritten.

Activations are `[channel, position × input]`, so that even a sum over 4 channels runs along long rows.
"""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

# A floor on probabilities that is lost in any sum: subnormal numbers would slow every later pass.
TINY = 1e-18

Factors = tuple[Tensor, ...]


@dataclass
class Weight:
    """A parameter's value and direction. The passes fill in its part of the gradient and of the product."""

    value: Tensor
    direction: Tensor = field(init=False)
    gradient: Tensor = field(init=False)
    product: Tensor = field(init=False)


class Affine:
    """y = W x + b."""

    def __init__(self, x: Tensor, weight: Weight, bias: Weight) -> None:
        self.x, self.weight, self.bias = x, weight, bias
        self.output = torch.addmm(bias.value[:, None], weight.value, x)

    def backward(self, g: Tensor) -> Tensor:
        self.g = g
        self.weight.gradient, self.bias.gradient = g @ self.x.T, g.sum(1)
        return self.weight.value.T @ g

    def push(self, dx: Tensor) -> Tensor:
        self.weight.product = self.g @ dx.T
        dy = torch.addmm(self.bias.direction[:, None], self.weight.value, dx)
        return dy.addmm_(self.weight.direction, self.x)

    def pull(self, dg: Tensor) -> Tensor:
        self.weight.product.addmm_(dg, self.x.T)
        self.bias.product = dg.sum(1)
        return (self.weight.value.T @ dg).addmm_(self.weight.direction.T, self.g)


class Normalization:
    """LayerNorm: y = γ u + β, where u = r (x − mean x) has unit variance."""

    def __init__(self, x: Tensor, gain: Weight, bias: Weight, eps: float) -> None:
        centred = x - x.mean(0)
        self.r = (centred.square().mean(0) + eps).rsqrt()
        self.u, self.gain, self.bias = centred * self.r, gain, bias
        self.output = torch.addcmul(bias.value[:, None], gain.value[:, None], self.u)

    def _jacobian(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """∂u/∂x, which is symmetric, times z; and the mean of u z."""
        result = self.u * z
        along = result.mean(0)
        torch.sub(z, z.mean(0), out=result)
        return result.addcmul_(self.u, along, value=-1).mul_(self.r), along

    def backward(self, g: Tensor) -> Tensor:
        self.gain.gradient, self.bias.gradient = (g * self.u).sum(1), g.sum(1)
        self.g = g
        self.gx, self.g_along = self._jacobian(g * self.gain.value[:, None])
        return self.gx

    def push(self, dx: Tensor) -> Tensor:
        du, along = self._jacobian(dx)
        g_du = self.g * du
        self.gain.product = g_du.sum(1)
        # The Jacobian itself changes with x. This is that change times the gradient, over −r.
        gain_g_du = self.gain.value @ g_du
        self.bent = torch.mul(self.gx, along, out=g_du).addcmul_(du, self.g_along)
        self.bent.addcmul_(self.u, gain_g_du, value=1 / len(du))
        dy = du.mul_(self.gain.value[:, None]).add_(self.bias.direction[:, None])
        return dy.addcmul_(self.gain.direction[:, None], self.u)

    def pull(self, dg: Tensor) -> Tensor:
        self.gain.product += (dg * self.u).sum(1)
        self.bias.product = dg.sum(1)
        dgu = dg.mul_(self.gain.value[:, None]).addcmul_(self.gain.direction[:, None], self.g)
        dgx = self._jacobian(dgu)[0].addcmul_(self.bent, self.r, value=-1)
        del self.bent
        return dgx


class Gelu:
    """y = x Φ(x)."""

    def __init__(self, x: Tensor) -> None:
        square = x.square()
        cdf, density = torch.special.ndtr(x), _decay(-square / 2) / math.sqrt(2 * math.pi)
        self.slope, self.curve = torch.addcmul(cdf, x, density), density * (2 - square)
        self.output: Tensor = x * cdf

    def backward(self, g: Tensor) -> Tensor:
        self.curve *= g
        return g * self.slope

    def push(self, dx: Tensor) -> Tensor:
        self.dx = dx
        return dx * self.slope

    def pull(self, dg: Tensor) -> Tensor:
        dgx = self.dx.mul_(self.curve).addcmul_(dg, self.slope)
        del self.dx
        return dgx


class SelfAttention:
    """From packed queries, keys and values to the heads' outputs.

    Vectors are `[head, channel, position, input]`, and maps `[head, query, key, input]`.
    """

    def __init__(self, x: Tensor, heads: int, length: int) -> None:
        self.shape = heads, len(x) // (3 * heads), length, -1
        self.scale: float = self.shape[1] ** -0.5
        self.q, self.k, self.v = self._unpacked(x)
        scores = _pair((self.q, self.k))
        maps = _decay(scores - scores.amax(2, keepdim=True))
        self.maps = maps / maps.sum(2, keepdim=True)
        self.output = _rows(_mix((self.maps, self.v)))

    def _unpacked(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = x.view(3, *self.shape)
        return query.mul_(self.scale), key, value

    def _packed(self) -> tuple[Tensor, tuple[Tensor, ...]]:
        """An empty array like the input, and its parts for the queries, keys and values."""
        packed = self.q.new_empty(3, *self.q.shape)
        return _rows(packed.flatten(0, 1)), packed.unbind()

    def backward(self, g: Tensor) -> Tensor:
        self.g = g.view(self.shape)
        g_maps = _pair((self.g, self.v))
        self.g_centred = g_maps - (self.maps * g_maps).sum(2, keepdim=True)
        self.g_scores = self.maps * self.g_centred
        gx, (gq, gk, gv) = self._packed()
        _mix((self.g_scores, self.k), out=gq).mul_(self.scale)
        _mix((_turned(self.g_scores), self.q), out=gk)
        _mix((_turned(self.maps), self.g), out=gv)
        return gx

    def push(self, dx: Tensor) -> Tensor:
        dq, dk, dv = self._unpacked(dx)
        d_maps = self._softmax_change(_pair((dq, self.k), (self.q, dk)).mul_(self.maps))
        self.pushed = dq, dk, dv, d_maps
        return _rows(_mix((d_maps, self.v), (self.maps, dv)))

    def pull(self, dg: Tensor) -> Tensor:
        dg, (dq, dk, dv, d_maps) = dg.view(self.shape), self.pushed
        del self.pushed
        weighted = _pair((dg, self.v), (self.g, dv)).mul_(self.maps).addcmul_(d_maps, self.g_centred)
        dg_scores = self._softmax_change(weighted)
        dgx, (dgq, dgk, dgv) = self._packed()
        _mix((dg_scores, self.k), (self.g_scores, dk), out=dgq).mul_(self.scale)
        _mix((_turned(dg_scores), self.q), (_turned(self.g_scores), dq), out=dgk)
        _mix((_turned(d_maps), self.g), (_turned(self.maps), dg), out=dgv)
        return dgx

    def _softmax_change(self, weighted: Tensor) -> Tensor:
        """w − A Σ w over the keys, in place. For w = A z, that is the softmax's Jacobian times z."""
        return weighted.addcmul_(self.maps, weighted.sum(2, keepdim=True), value=-1)


def _decay(exponent: Tensor) -> Tensor:
    return exponent.clamp(min=math.log(TINY)).exp_()


def _rows(vectors: Tensor) -> Tensor:
    return vectors.flatten(2).flatten(0, 1)


def _turned(maps: Tensor) -> Tensor:
    return maps.transpose(1, 2)


def _pair(*terms: tuple[Tensor, Tensor]) -> Tensor:
    """The map Σ_channel a[query] b[key], summed over the terms (a, b)."""
    return _contract([(a[:, :, :, None].unbind(1), b[:, :, None].unbind(1)) for a, b in terms])


def _mix(*terms: tuple[Tensor, Tensor], out: Tensor | None = None) -> Tensor:
    """The vectors Σ_key map[query, key] b[key], summed over the terms (map, b)."""
    return _contract([(b[:, :, None].unbind(3), maps[:, None].unbind(3)) for maps, b in terms], out)


def _contract(terms: list[tuple[Factors, Factors]], out: Tensor | None = None) -> Tensor:
    """A sum of products, kept in one small array. That beats `bmm` on matrices as small as 12 × 4."""
    pairs = [pair for lefts, rights in terms for pair in zip(lefts, rights, strict=True)]
    total = torch.mul(*pairs[0], out=out).contiguous()
    for left, right in pairs[1:]:
        total.addcmul_(left, right)
    return total

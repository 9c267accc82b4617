"""Reads the matrices of AWQ, GPTQ and FP8 checkpoints, rearranged but never rounded again."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.engine.checkpoint.quantisation import WHOLE, Floats, Gptq, Quantisation
from lockstep.engine.checkpoint.tensors import FLOAT_TYPES, TensorFiles
from lockstep.engine.families.stored import Rows
from lockstep.kernels.quantised import Quantised

_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # in a word, of each of its eight outputs
_FP8_NAN = 0x7F
_SCALE_TYPES = (*FLOAT_TYPES, torch.float8_e8m0fnu)
_ZERO_TYPES = (*FLOAT_TYPES, torch.float8_e4m3fn, torch.int8)
_ACTIVATION_SCALES = (
    "input_scale",
    "input_scale_ub",
    "input_zero_point",
    "output_scale",
    "prob_scale",
    "q_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
)


@dataclass(frozen=True)
class QuantisedFiles:
    files: TensorFiles
    method: Quantisation

    def __contains__(self, module: str) -> bool:
        """Publishers leave some modules unquantised, and their tensors show which."""
        kinds = ("qweight", "weight_scale", "weight_scale_inv")
        return any(f"{module}.{kind}" in self.files for kind in kinds)

    def read(self, module: str, shape: tuple[int, int], rows: slice | Rows) -> Quantised:
        matrix = _StoredMatrix(self, module, *shape, torch.arange(shape[0])[rows])
        if isinstance(self.method, Floats):
            return matrix.fp8(self.method)
        return matrix.gptq(self.method) if isinstance(self.method, Gptq) else matrix.awq()

    def is_needless(self, name: str) -> bool:
        """Whether a tensor may go unread. Some publishers store a bias or zero point of zeros."""
        module, _, kind = name.rpartition(".")
        if kind in ("bias", "weight_zero_point") and module in self:
            return not self.files.whole(name, _ZERO_TYPES).float().any()
        return kind in _ACTIVATION_SCALES


@dataclass(frozen=True)
class _StoredMatrix:
    source: QuantisedFiles
    module: str
    outputs: int
    inputs: int
    mine: Tensor  # the outputs that are wanted

    def awq(self) -> Quantised:
        places = torch.tensor(_AWQ_PLACES)
        codes = self._unpacked(self._words("qweight", self.inputs, len(places)), places)
        zeros = self._unpacked(self._words("qzeros", self._groups, len(places)), places)
        return self._made(codes, self._scales(), zeros)

    def gptq(self, method: Gptq) -> Quantised:
        in_word = 32 // method.bits
        words = self._tensor("qweight", (torch.int32,), (-(-self.inputs // in_word), self.outputs))
        codes = words.T[self.mine].contiguous().view(torch.uint8)
        if method.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)
        order = self._order(method)
        codes = codes[:, : self.inputs] if order is None else codes.index_select(1, order)
        return self._made(codes, self._scales(), self._gptq_zeros(method), order)

    def fp8(self, method: Floats) -> Quantised:
        stored = self._tensor("weight", (torch.float8_e4m3fn,), (self.outputs, self.inputs))
        codes = stored.view(torch.uint8)[self.mine]
        if codes.numel() and (codes & _FP8_NAN).max() == _FP8_NAN:
            raise self.source.files.fault(f"{self.module}.weight", "holds a NaN")
        shapes: dict[tuple[int, ...], int] = {(): self.outputs, (1,): self.outputs}
        shapes |= {(1, 1): self.outputs, (self.outputs,): 1, (self.outputs, 1): 1}
        if method.block:
            shapes[-(-self.outputs // method.block[0]), self._groups] = method.block[0]
        # Despite its name, `weight_scale_inv` multiplies too, unless the config says otherwise.
        kind = "weight_scale" if self._has("weight_scale") else "weight_scale_inv"
        scales = self._tensor(kind, _SCALE_TYPES, *shapes).float()
        if method.weight_scale_semantics == "inverse":
            scales = 1 / scales
            if not scales.isfinite().all():
                raise self.source.files.fault(f"{self.module}.{kind}", "has no inverse")
        height = shapes[tuple(scales.shape)]
        by_output = scales.reshape(-(-self.outputs // height), -1)[self.mine // height]
        return self._made(codes, by_output.expand(-1, self._groups))

    @property
    def _width(self) -> int:
        return self.inputs if self.source.method.width == WHOLE else self.source.method.width

    @property
    def _groups(self) -> int:
        return -(-self.inputs // self._width)

    def _order(self, method: Gptq) -> Tensor | None:
        """Act-order scatters each group over the inputs. Sorting brings it together again."""
        if not (self._has("g_idx") or (method.desc_act and self._groups > 1)):
            return None
        groups = self._tensor("g_idx", (torch.int32, torch.int64), (self.inputs,)).long()
        in_order = torch.arange(self.inputs) // self._width
        if not torch.equal(groups.sort().values, in_order):
            problem = f"does not put {self._width} inputs in each group"
            raise self.source.files.fault(f"{self.module}.g_idx", problem)
        # One expert may be in order by chance, but all must be packed alike.
        may_scatter = method.desc_act and not method.static_groups and self._groups > 1
        if not may_scatter and torch.equal(groups, in_order):
            return None
        return groups.argsort(stable=True).int()

    def _scales(self) -> Tensor:
        return self._tensor("scales", FLOAT_TYPES, (self._groups, self.outputs)).T[self.mine]

    def _gptq_zeros(self, method: Gptq) -> Tensor:
        """The first version stores each zero less 1, so that 0 wraps around to the largest code.

        GPTQModel subtracts from a whole word at once, so there a 0 also borrows from its neighbour.
        """
        places, largest = torch.arange(32 // method.bits), 2**method.bits - 1
        words = self._words("qzeros", self._groups, len(places))
        if method.checkpoint_format == "gptq_v2":
            return self._unpacked(words, places)
        if method.is_by_gptqmodel:
            return self._unpacked(words + 0xFFFF_FFFF // largest, places)  # 1 in every place
        return self._unpacked(words, places).add(1).bitwise_and(largest)

    def _words(self, kind: str, height: int, in_word: int) -> Tensor:
        """`[height, words]` int32. Each word holds the codes of `in_word` consecutive outputs."""
        return self._tensor(kind, (torch.int32,), (height, -(-self.outputs // in_word)))

    def _unpacked(self, words: Tensor, places: Tensor) -> Tensor:
        """`[mine, height]` uint8."""
        in_word, bits = len(places), 32 // len(places)
        needed, which = (self.mine // in_word).unique(return_inverse=True)
        shifts = (places[self.mine % in_word] * bits).int()[:, None]
        codes: Tensor = words.T[needed].contiguous()[which] >> shifts & 2**bits - 1
        return codes.to(torch.uint8)

    def _made(
        self,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        order: Tensor | None = None,
    ) -> Quantised:
        scheme = self.source.method.scheme
        stored_group = torch.arange(0, self.inputs, scheme.group_size) // self._width
        zeros = None if zeros is None else zeros[:, stored_group]
        return Quantised.of(scheme, codes, scales[:, stored_group], zeros, order)

    def _has(self, kind: str) -> bool:
        return f"{self.module}.{kind}" in self.source.files

    def _tensor(
        self, kind: str, types: tuple[torch.dtype, ...], *shapes: tuple[int, ...]
    ) -> Tensor:
        name, files = f"{self.module}.{kind}", self.source.files
        tensor = files.whole(name, types)
        if tensor.shape not in shapes:
            implied = " or ".join(map(str, shapes))
            raise files.fault(
                name, f"has shape {tuple(tensor.shape)}, but the config implies {implied}"
            )
        if tensor.dtype in _SCALE_TYPES and not tensor.float().isfinite().all():
            raise files.fault(name, "holds a NaN or an infinity")
        return tensor

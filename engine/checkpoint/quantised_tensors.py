"""Reads the matrices of quantised checkpoints, rearranged but never rounded again."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.engine.checkpoint.encodings import WHOLE, Fp4, Fp8, Gptq, PackedIntegers, Storage
from lockstep.engine.checkpoint.quantisation import Quantisation
from lockstep.engine.checkpoint.tensors import FLOAT_TYPES, TensorFiles
from lockstep.engine.families.stored import Rows
from lockstep.kernels.quantised import Quantised

_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # in a word, of each of its eight outputs
_FP8_NAN = 0x7F
_SCALE_TYPES = (*FLOAT_TYPES, torch.float8_e8m0fnu)
_ZERO_TYPES = (*FLOAT_TYPES, torch.float8_e4m3fn, torch.int8)
_ACTIVATION_SCALES = (
    "activation_scale",
    "input_global_scale",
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
        storage = self._storage_of(module, shape[1])
        matrix = _StoredMatrix(self.files, storage, module, *shape, torch.arange(shape[0])[rows])
        match storage:
            case Fp8():
                return matrix.fp8(storage)
            case Fp4():
                return matrix.fp4()
            case PackedIntegers():
                return matrix.packed_integers(storage)
            case Gptq():
                return matrix.gptq(storage)
        return matrix.awq()

    def _storage_of(self, module: str, inputs: int) -> Storage:
        """The first of the config's kinds that the tensors fit. Reading refuses a misfit."""

        def fits(kind: Storage) -> bool:
            name = f"{module}.weight_packed"
            codes = self.files.peek(name if name in self.files else f"{module}.weight")
            scales = self.files.peek(f"{module}.weight_scale")
            row_bytes = codes.shape[-1] * codes.itemsize
            groups = 1 if kind.width == WHOLE else -(-inputs // kind.width)
            is_same_type = (codes.dtype == torch.int32) == isinstance(kind, PackedIntegers)
            is_same_width = 0 <= 8 * row_bytes - inputs * kind.scheme.bits < 32
            return is_same_type and is_same_width and scales.shape[1:] in ((), (groups,))

        first, *others = self.method.kinds
        return next(filter(fits, self.method.kinds), first) if others else first

    def is_needless(self, name: str) -> bool:
        """Whether a tensor may go unread. Some publishers store a bias or zero point of zeros."""
        module, _, kind = name.rpartition(".")
        if kind in ("bias", "weight_zero_point") and module in self:
            return not self.files.whole(name, _ZERO_TYPES).float().any()
        return kind in (*_ACTIVATION_SCALES, "weight_shape")


@dataclass(frozen=True)
class _StoredMatrix:
    files: TensorFiles
    storage: Storage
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
        codes = _fields(words.T[self.mine], method.bits)
        may_scatter = method.desc_act and not method.static_groups
        order = self._order("g_idx", method.desc_act, may_scatter)
        codes = codes[:, : self.inputs] if order is None else codes.index_select(1, order)
        return self._made(codes, self._scales(), self._gptq_zeros(method), order)

    def fp8(self, method: Fp8) -> Quantised:
        stored = self._tensor("weight", (torch.float8_e4m3fn,), (self.outputs, self.inputs))
        codes = stored.view(torch.uint8)[self.mine]
        if codes.numel() and (codes & _FP8_NAN).max() == _FP8_NAN:
            raise self.files.fault(f"{self.module}.weight", "holds a NaN")
        shapes: dict[tuple[int, ...], int] = {(): self.outputs, (1,): self.outputs}
        shapes |= {(1, 1): self.outputs, (self.outputs,): 1, (self.outputs, 1): 1}
        shapes[-(-self.outputs // method.block[0]), self._groups] = method.block[0]
        # Despite its name, `weight_scale_inv` multiplies too, unless the config says otherwise.
        kind = "weight_scale" if self._has("weight_scale") else "weight_scale_inv"
        scales = self._tensor(kind, _SCALE_TYPES, *shapes).float()
        if method.weight_scale_semantics == "inverse":
            scales = 1 / scales
            if not scales.isfinite().all():
                raise self.files.fault(f"{self.module}.{kind}", "has no inverse")
        height = shapes[tuple(scales.shape)]
        by_output = scales.reshape(-(-self.outputs // height), -1)[self.mine // height]
        return self._made(codes, by_output.expand(-1, self._groups))

    def packed_integers(self, method: PackedIntegers) -> Quantised:
        """Codes are packed along the inputs, and zeros along the outputs, both unsigned."""
        in_word, middle = 32 // method.bits, 2 ** (method.bits - 1)
        shape = self.outputs, -(-self.inputs // in_word)
        codes = _fields(
            self._tensor("weight_packed", (torch.int32,), shape)[self.mine], method.bits
        )
        order = self._order("weight_g_idx", method.has_act_order, method.has_act_order)
        codes = codes[:, : self.inputs] if order is None else codes.index_select(1, order)
        shapes = (self.outputs, self._groups), (1,), ()
        scales = self._tensor("weight_scale", FLOAT_TYPES, *shapes)
        scales = scales.expand(shapes[0])[self.mine]
        zeros = torch.full(scales.shape, middle)
        if method.has_zeros:
            shape = -(-self.outputs // in_word), self._groups
            words = self._tensor("weight_zero_point", (torch.int32,), shape)
            zeros = self._unpacked(words.T, torch.arange(in_word))
        return self._made(codes, scales, zeros, order)

    def fp4(self) -> Quantised:
        scheme, is_modelopt = self.storage.scheme, not self._has("weight_packed")
        shape = self.outputs, self._groups * scheme.group_size // 2
        codes = self._tensor("weight" if is_modelopt else "weight_packed", (torch.uint8,), shape)
        is_mx, shape = scheme.encoding == "mxfp4", (self.outputs, self._groups)
        types = (torch.uint8, torch.float8_e8m0fnu) if is_mx else (torch.float8_e4m3fn,)
        scales = self._tensor("weight_scale", types, shape).view(torch.uint8)[self.mine]
        nan = 0xFF if is_mx else _FP8_NAN
        if (scales & nan == nan).any():
            raise self.files.fault(f"{self.module}.weight_scale", "holds a NaN")
        whole = torch.ones(1)
        if not is_mx:  # ModelOpt multiplies by it, and compressed-tensors divides
            kind = "weight_scale_2" if is_modelopt else "weight_global_scale"
            stored = self._tensor(kind, FLOAT_TYPES, (), (1,)).float().reshape(1)
            if not (whole := stored if is_modelopt else 1 / stored).isfinite():
                raise self.files.fault(f"{self.module}.{kind}", "has no inverse")
        row_scales = whole.repeat(len(self.mine))
        return Quantised.of_fp4(scheme, self.inputs, codes[self.mine], scales, row_scales)

    @property
    def _width(self) -> int:
        return self.inputs if self.storage.width == WHOLE else self.storage.width

    @property
    def _groups(self) -> int:
        return -(-self.inputs // self._width)

    def _order(self, kind: str, is_needed: bool, may_scatter: bool) -> Tensor | None:
        """Act-order scatters each group over the inputs. Sorting brings it together again."""
        if not (self._has(kind) or (is_needed and self._groups > 1)):
            return None
        groups = self._tensor(kind, (torch.int32, torch.int64), (self.inputs,)).long()
        in_order = torch.arange(self.inputs) // self._width
        if not torch.equal(groups.sort().values, in_order):
            problem = f"does not put {self._width} inputs in each group"
            raise self.files.fault(f"{self.module}.{kind}", problem)
        # One expert may be in order by chance, but all must be packed alike.
        if not (may_scatter and self._groups > 1) and torch.equal(groups, in_order):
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
        scheme = self.storage.scheme
        stored_group = torch.arange(0, self.inputs, scheme.group_size) // self._width
        zeros = None if zeros is None else zeros[:, stored_group]
        return Quantised.of(scheme, codes, scales[:, stored_group], zeros, order)

    def _has(self, kind: str) -> bool:
        return f"{self.module}.{kind}" in self.files

    def _tensor(
        self, kind: str, types: tuple[torch.dtype, ...], *shapes: tuple[int, ...]
    ) -> Tensor:
        name, files = f"{self.module}.{kind}", self.files
        tensor = files.whole(name, types)
        if tensor.shape not in shapes:
            implied = " or ".join(map(str, shapes))
            raise files.fault(
                name, f"has shape {tuple(tensor.shape)}, but the config implies {implied}"
            )
        if tensor.dtype in _SCALE_TYPES and not tensor.float().isfinite().all():
            raise files.fault(name, "holds a NaN or an infinity")
        return tensor


def _fields(words: Tensor, bits: int) -> Tensor:
    """Each row's codes, one to a byte. A word's first is in its lowest bits."""
    codes = words.contiguous().view(torch.uint8)
    return torch.stack([codes & 15, codes >> 4], dim=2).flatten(1) if bits == 4 else codes

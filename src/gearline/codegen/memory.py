"""Loads and stores. The form of the index decides between a scalar, a vector and a gather."""

from __future__ import annotations

from collections.abc import Iterator

from gearline.codegen.indices import Indices
from gearline.codegen.narrow import narrow, widen
from gearline.codegen.values import Operand, Pointer, Val, llvm_type, mangled
from gearline.graph import dims
from gearline.graph.dims import Dim
from gearline.graph.dtypes import BF16, BOOL, F16, I32, I64, U8, U16, DType, highest, working

_MOST_RUNS = 4  # more are no faster than a gather


def _stored(dtype: DType) -> DType:
    return U8 if dtype == BOOL else U16 if dtype in (F16, BF16) else working(dtype)


def _runs(distances: dict[int, int], lanes: int) -> Iterator[tuple[int, int, dict[int, int]]]:
    """Covers the places that some lanes want. Gives each run's start and width, and which element each lane picks."""
    end, left = max(distances.values()) + 1, dict(distances)
    while left:
        near = [distance for distance in left.values() if distance < min(left.values()) + lanes]
        needed, room = max(near) + 1 - min(near), end - min(distances.values())
        width = min(1 << (needed - 1).bit_length(), 1 << room.bit_length() - 1)
        start = min(*near, end - width)
        yield start, width, {lane: left.pop(lane) - start for lane in list(left) if left[lane] < start + width}


class Memory(Indices):
    """The pointers of the kernel builder."""

    def advance(self, pointer: Pointer, offset: Dim) -> Pointer:
        constant = dims.terms_of(offset).get((), 0)
        element = llvm_type(_stored(pointer.dtype))
        for step in [*self.summands(offset - constant), *self.summands(constant)]:
            moved = self.emit(f"getelementptr {element}, {pointer}, {step}", I64, 1, (pointer, step))
            pointer = Pointer(self, moved.ref, pointer.dtype, moved.depth)
        return pointer

    def local(self, dtype: DType, count: int) -> Pointer:
        """A small array on the stack."""
        return Pointer(self, self.reserve(f"i8, i64 {count * dtype.itemsize}, align 64"), dtype)

    def pointer(self, address: Val, dtype: DType) -> Pointer:
        made = self.emit(f"inttoptr {address} to ptr", I64, 1, (address,))
        return Pointer(self, made.ref, dtype, made.depth)

    def address(self, pointer: Pointer) -> Val:
        return self.emit(f"ptrtoint {pointer} to i64", I64, 1, (pointer,))

    def invariant(self, pointer: Pointer, offset: int = 0) -> Val:
        """Loads an element that is always readable and never changes, so that the load can leave all loops."""
        at, stored = pointer + offset, _stored(pointer.dtype)
        return self._decode(self.emit(f"load {llvm_type(stored)}, {at}", stored, 1, (at,)), pointer.dtype)

    def prefetch(self, pointer: Pointer, *, level: int = 1, write: bool = False) -> None:
        """Starts to bring a line into the cache of this level. Any address will do."""
        self.call_void("llvm.prefetch.p0", pointer, *(self.constant(n, I32) for n in (write, 4 - level, 1)))

    def load(self, pointer: Pointer, offset: Dim) -> Val:
        stored, lanes = _stored(pointer.dtype), self.target.lanes
        vector, align = llvm_type(stored, lanes), stored.itemsize
        if not self.varies(offset):
            return self._decode(self.emit(f"load {llvm_type(stored)}, {pointer + offset}", stored), pointer.dtype)
        stride, start = dims.split(offset, self._lane)
        if stride == 1 and not self.varies(start):
            if self.mask is None:
                return self._decode(
                    self.emit(f"load {vector}, {pointer + start}, align {align}", stored, lanes), pointer.dtype
                )
            if stored.itemsize < 4 and (found := self._load_runs(pointer, offset)) is not None:
                return found  # few processors have masked loads of these
            name, place, kind = f"load.{mangled(stored, lanes)}.p0", (pointer + start).ref, "ptr"
        elif self._may_be_one(stride, start):
            return self.choose(
                self.integer(stride).eq(1),
                lambda: self.load(pointer, start + self.lane),
                lambda: self.load(pointer, self.index(self.integer(offset))),
            )
        elif (found := self._load_runs(pointer, offset)) is not None:
            return found
        else:
            name, kind = f"gather.{mangled(stored, lanes)}.v{lanes}p0", f"<{lanes} x ptr>"
            place = self._addresses(pointer, offset)
        mask = self._mask()
        head = self.declare(f"llvm.masked.{name}", vector, [kind, mask.type, vector])
        text = f"{head}({kind} align {align} {place}, {mask}, {vector} zeroinitializer)"
        return self._decode(self.emit(text, stored, lanes), pointer.dtype)

    def store(self, pointer: Pointer, offset: Dim, operand: Operand) -> None:
        value, lanes = self._encode(self.value(operand, working(pointer.dtype)), pointer.dtype), self.target.lanes
        align = value.dtype.itemsize
        if not self.varies(offset):
            # The index of an axis of length 1 drops out of an offset. In a vector along it only lane 0 is active.
            assert value.lanes == 1 or self.mask is not None, "a varying value needs a varying index"
            self.do(f"store {self.extract(value, 0)}, {pointer + offset}")
            return
        value = self.spread(value)
        stride, start = dims.split(offset, self._lane)
        if stride == 1 and not self.varies(start):
            if self.mask is None:
                self.do(f"store {value}, {pointer + start}, align {align}")
                return
            if (count := self.active_lanes) and self.target.lanes < 16:  # masked stores are slow before AVX-512
                first = self.shuffle(value, value, range(count)) if count > 1 else self.extract(value, 0)
                self.do(f"store {first}, {pointer + start}, align {align}")
                return
            self._store_masked(value, (pointer + start).ref, self._mask())
        elif stride in range(2, _MOST_RUNS + 1) and not self.varies(start) and "avx512bw" in self.target.features:
            step = dims.static(stride)
            for run in range(0, step * lanes, lanes):  # each run gets the lanes that fall in it
                picks = [lanes if place % step else place // step for place in range(run, run + lanes)]
                mask = self.shuffle(self._mask(), self.constant(False, BOOL, lanes), picks)
                self._store_masked(self.shuffle(value, value, picks), (pointer + (start + run)).ref, mask)
        else:
            self._store_masked(value, self._addresses(pointer, offset), self._mask(), scatters=True)

    def _store_masked(self, value: Val, place: str, mask: Val, *, scatters: bool = False) -> None:
        vector, lanes = mangled(value.dtype, value.lanes), value.lanes
        name, kind = (f"scatter.{vector}.v{lanes}p0", f"<{lanes} x ptr>") if scatters else (f"store.{vector}.p0", "ptr")
        head = self.declare(f"llvm.masked.{name}", "void", [value.type, kind, mask.type])
        self.do(f"{head}({value}, {kind} align {value.dtype.itemsize} {place}, {mask})")

    def _load_runs(self, pointer: Pointer, offset: Dim) -> Val | None:
        """Loads a few runs of neighbours and shuffles them, if the lanes are known distances apart.

        That serves small strides, reversals and repeats. A run never reaches past the first or last element wanted.
        """
        count, lanes, stored = self.active_lanes, self.target.lanes, _stored(pointer.dtype)
        if not count or not dims.symbols_of(offset).isdisjoint(self._varying - {self._lane}):
            return None
        groups: dict[Dim, dict[int, int]] = {}  # each lane's distance from a base
        for lane in range(count):
            place = dims.substitute(offset, {self._lane: lane})
            distance = dims.terms_of(place).get((), 0)
            groups.setdefault(place - distance, {})[lane] = distance
            if len(groups) > _MOST_RUNS:
                return None
        runs = [(base, *run) for base, distances in groups.items() for run in _runs(distances, lanes)]
        if len(runs) > min(_MOST_RUNS, max(count // 2, 2)):
            return None
        result = self.constant(0, stored, lanes)
        for base, start, width, picks in runs:
            run = self.emit(f"load {llvm_type(stored, width)}, {pointer + (base + start)}, align 1", stored, width)
            run = self.shuffle(run, run, [picks.get(i, 0) for i in range(lanes)]) if width > 1 else self.spread(run)
            result = self.shuffle(result, run, [i + lanes * (i in picks) for i in range(lanes)])
        return self._decode(result, pointer.dtype)

    def _may_be_one(self, stride: Dim, start: Dim) -> bool:
        """Whether this is the stride of a run-time broadcast, for which a test spares most runs a gather."""
        return not dims.is_static(stride) and dims.bounds(stride)[1] == 1 and not self.varies(stride + start)

    def _mask(self) -> Val:
        return self.constant(True, BOOL, self.target.lanes) if self.mask is None else self.mask

    def _addresses(self, pointer: Pointer, offset: Dim) -> str:
        varying = dims.from_terms(
            {m: c for m, c in dims.terms_of(offset).items() if self.varies(dims.from_terms({m: 1}))}
        )
        base, steps = pointer + (offset - varying), self.integer(varying)
        if max(map(abs, dims.bounds(varying))) <= highest(I32):  # one instruction then serves twice as many lanes
            steps = steps.to(I32)
        text = f"getelementptr {llvm_type(_stored(pointer.dtype))}, {base}, {steps}"
        return self.emit(text, I64, steps.lanes, (base, steps)).ref

    def _decode(self, bits: Val, dtype: DType) -> Val:
        return widen(bits, dtype) if dtype in (F16, BF16) else bits.to(working(dtype))

    def _encode(self, value: Val, dtype: DType) -> Val:
        return narrow(value, dtype) if dtype in (F16, BF16) else value.to(_stored(dtype))

"""Loads and stores. Inside a vector loop, the stride of the index decides what they become."""

from dataclasses import dataclass

from tensorglass.codegen.llvm.indices import Indices
from tensorglass.codegen.llvm.writer import Value, Writer, element_type, type_text, vector, zeros
from tensorglass.ir import dtypes, sizes
from tensorglass.ir.loops import MOST_LANES, Buffer
from tensorglass.ir.sizes import Atom, Size, Symbol

_WIDEST_SHUFFLED_STRIDE = 4
_LONGEST_ROW = 144
_ZEROS = Value("@zeros", "ptr")
ZEROS_DEFINITION = f"@zeros = private constant [{16 * MOST_LANES} x i8] zeroinitializer, align 64"


@dataclass(frozen=True)
class Lanes:
    """The iterations of the vector loop that the code is in."""

    variable: Symbol | None = None
    width: int = 0
    """A power of two, since LLVM keeps no other vectors in registers from one block to the next."""
    count: int = 0
    """How many lanes can be in use."""
    mask: Value | None = None
    """Which of those are, where that is known only when the program runs."""

    @property
    def active(self) -> Value | None:
        """A mask, unless every lane is in use."""
        if self.mask or self.count == self.width:
            return self.mask
        return _first(self.count, self.width)


def _first(count: int, width: int) -> Value:
    return vector((int(lane < count) for lane in range(width)), "i1")


class Memory:
    """One buffer."""

    def __init__(
        self,
        indices: Indices,
        buffer: Buffer,
        pointer: Value,
        *,
        changes: bool,
        on_stack: bool = False,
        is_aligned: bool = False,
    ):
        self.indices, self.writer, self.pointer = indices, indices.writer, pointer
        self.dtype = buffer.type.dtype
        self.element = stored_type(buffer)
        self.alignment = f"align {self.dtype.bytes if is_aligned else 1}"
        """Weights that are mapped from a file may start at any byte."""
        self.on_stack = on_stack
        """Then it has room for a whole vector past its end, and no other thread sees it."""
        self._changes = changes
        self._last_run: tuple[Size, Symbol | None, Size, Size | None] = (0, None, 0, None)
        self._read = self.writer.fresh if changes else self.writer.pure

    def _address(self, index: Size) -> Value:
        # The constant goes last, so that the copies of an unrolled loop share the rest.
        distance = sizes.terms(index).get((), 0)
        varying = self.indices.offset(index - distance) if index != distance else 0
        return self.writer.offset(self.writer.offset(self.pointer, self.element, varying), self.element, distance)

    def _stride(self, index: Size, lanes: Lanes) -> Size | None:
        if lanes.variable is None:
            return 0
        if any(self.indices.varies(leaf) for leaf in sizes.leaves(index) - {lanes.variable}):
            return None
        return sizes.stride(index, lanes.variable)

    def _lane_address(self, index: Size, lanes: Lanes, lane: int) -> Value:
        assert lanes.variable
        if (index, lanes.variable) != self._last_run[:2]:  # the lanes of one access come one after another
            self._last_run = (
                index,
                lanes.variable,
                sizes.substitute(index, {lanes.variable: 0}),
                self._stride(index, lanes),
            )
        *_, first, stride = self._last_run
        if stride is None:
            position = self.writer.extract(self.indices.narrowest(index)[0], lane)
            return self.writer.offset(self.pointer, self.element, position)
        return self._address(first + stride * lane)

    def _addresses(self, index: Size, lanes: Lanes) -> Value:
        positions = self.writer.spread(self.indices.narrowest(index)[0], lanes.width)
        return self.writer.offset(self.pointer, self.element, positions)

    # Loads

    def load(self, index: Size, lanes: Lanes, condition: Value | None) -> Value:
        settled = self.indices.settled(index)
        stride = self._stride(settled, lanes)
        across = None if condition or lanes.mask else self._across(index, stride)
        value = self._load_column(index, across, lanes) if across else self._load(settled, stride, lanes, condition)
        if self.dtype is dtypes.pred:
            return self.writer.binary("icmp ne", value, 0)
        return self.writer.cast("trunc", value, element_type(self.dtype))

    def prefetch(self, index: Size) -> None:
        """Into the second-level cache, so that it displaces nothing that is in use."""
        self.writer.do(f"call void @llvm.prefetch({self._address(self.indices.settled(index))}, i32 0, i32 2, i32 1)")

    def _across(self, index: Size, stride: Size | None) -> Atom | None:
        """For a load that is scattered over the lanes, an unrolled loop along which it is contiguous."""
        if self._changes or stride is None or (isinstance(stride, int) and abs(stride) <= _WIDEST_SHUFFLED_STRIDE):
            return None
        loops = (
            x for x in self.indices.fixed if isinstance(n := self.indices.extents[x], int) and 1 < n <= _LONGEST_ROW
        )
        return next((x for x in loops if sizes.stride(index, x) == 1), None)

    def _load_column(self, index: Size, across: Atom, lanes: Lanes) -> Value:
        """Load a row for each lane, and transpose them. All iterations of the unrolled loop share that work."""
        writer, position = self.writer, sizes.estimate(self.indices.fixed[across])
        length = sizes.estimate(self.indices.extents[across])
        side = min(sizes.next_power_of_two(length + 1) // 2, lanes.width)
        start = min(position - position % side, length - side)  # the last square may overlap the one before
        corner = self.indices.settled(sizes.substitute(index, {across: start}))
        rows = [self._whole(self._lane_address(corner, lanes, lane), side) for lane in range(lanes.count)]
        rows += [zeros(self.element, side)] * (lanes.width - lanes.count)
        return transposed(writer, rows)[position - start]

    def _load(self, index: Size, stride: Size | None, lanes: Lanes, condition: Value | None) -> Value:
        writer, is_uniform = self.writer, not (condition and condition.lanes)
        if is_uniform and (stride == 0 or (stride == 1 and not lanes.active)):
            address = self._lane_address(index, lanes, 0) if stride else self._address(index)
            address = writer.select(condition, address, _ZEROS) if condition else address
            return self._whole(address, lanes.width if stride else 0)
        if stride == 1 and self.on_stack and not condition:
            value = self._whole(self._lane_address(index, lanes, 0), lanes.width)
            # Idle lanes hold what the stack held before, and a subnormal there would cost a hundred cycles in each use.
            assert lanes.active
            return writer.select(lanes.active, value, zeros(self.element, lanes.width))
        mask = narrowed(writer, lanes, condition).mask
        if isinstance(stride, int) and 0 < abs(stride) <= _WIDEST_SHUFFLED_STRIDE:
            return self._load_run(index, stride, lanes, mask)
        if mask:
            return self._masked("gather", self._addresses(index, lanes), mask)
        value = zeros(self.element, lanes.width)
        for lane in range(lanes.count):
            value = writer.insert(value, self._whole(self._lane_address(index, lanes, lane), 0), lane)
        return value

    def _load_run(self, index: Size, stride: int, lanes: Lanes, mask: Value | None) -> Value:
        """Load all from the lowest address to the highest, and pick the lanes out."""
        lowest = 0 if stride > 0 else lanes.count - 1
        places = [(lane - lowest) * stride for lane in range(lanes.count)]
        span = max(places) + 1
        width = max(sizes.next_power_of_two(span), lanes.width)
        address = self._lane_address(index, lanes, lowest)
        if mask:
            mask = self.writer.shuffle(mask, [places.index(x) if x in places else lanes.width for x in range(width)])
        elif span < width:
            mask = _first(span, width)
        run = self._masked("load", address, mask) if mask else self._whole(address, width)
        spare = range(lanes.count, lanes.width) if stride == 1 else [width] * (lanes.width - lanes.count)
        return self.writer.shuffle(run, [*places, *spare])

    def _whole(self, address: Value, width: int) -> Value:
        return self._read(self.element, width, f"load {type_text(self.element, width)}, {address}, {self.alignment}")

    def _masked(self, kind: str, address: Value, mask: Value) -> Value:
        if kind == "load" and self.writer.is_for_gpu:
            return self._masked("gather", self._run_from(address, mask.lanes), mask)
        otherwise = zeros(self.element, mask.lanes)
        arguments = f"{address.type} {self.alignment} {address.text}, {mask}, {otherwise}"
        return self._read(self.element, mask.lanes, f"call {otherwise.type} @llvm.masked.{kind}({arguments})")

    def _run_from(self, address: Value, width: int) -> Value:
        return self.writer.offset(address, self.element, vector(range(width)))

    # Stores

    def store(self, index: Size, value: Value, lanes: Lanes) -> None:
        writer, index = self.writer, self.indices.settled(index)
        value = writer.spread(writer.cast("zext", value, self.element), lanes.width)
        if not lanes.width:
            self._put(value, self._address(index))
        elif self._stride(index, lanes) == 1:
            self._store_run(value, self._lane_address(index, lanes, 0), lanes)
        elif lanes.mask:
            self._put_masked("scatter", value, self._addresses(index, lanes), lanes.mask)
        else:
            for lane in range(lanes.count):
                self._put(writer.extract(value, lane), self._lane_address(index, lanes, lane))

    def _store_run(self, value: Value, address: Value, lanes: Lanes) -> None:
        if lanes.active and self.on_stack:
            # A masked store would keep the buffer out of registers.
            self._put(self.writer.select(lanes.active, value, self._whole(address, lanes.width)), address)
        elif lanes.mask:
            self._put_masked("store", value, address, lanes.mask)
        else:
            self._put(self.writer.shuffle(value, range(lanes.count)), address)

    def _put(self, value: Value, address: Value) -> None:
        self.writer.do(f"store {value}, {address}, {self.alignment}")

    def _put_masked(self, kind: str, value: Value, address: Value, mask: Value) -> None:
        if kind == "store" and self.writer.is_for_gpu:
            kind, address = "scatter", self._run_from(address, mask.lanes)
        self.writer.do(
            f"call void @llvm.masked.{kind}({value}, {address.type} {self.alignment} {address.text}, {mask})"
        )


def transposed(writer: Writer, rows: list[Value]) -> list[Value]:
    """Rows that are short are first put side by side. Then each step swaps the corners of ever larger squares."""
    side = rows[0].lanes
    while len(rows) > side:
        pairs = [(at, at + side) for start in range(0, len(rows), 2 * side) for at in range(start, start + side)]
        rows = [writer.mix(rows[a], rows[b], range(2 * rows[0].lanes)) for a, b in pairs]
    width = rows[0].lanes
    for step in (1 << bit for bit in range(side.bit_length() - 1)):
        low = [lane if not lane & step else width + lane - step for lane in range(width)]
        high = [lane + step if not lane & step else width + lane for lane in range(width)]
        rows = [writer.mix(rows[at & ~step], rows[at | step], high if at & step else low) for at in range(side)]
    return rows


def stored_type(buffer: Buffer) -> str:
    """Each element takes at least a byte."""
    return "i8" if buffer.type.dtype.bits < 8 else element_type(buffer.type.dtype)


def narrowed(writer: Writer, lanes: Lanes, condition: Value | None) -> Lanes:
    """Only those of the lanes in which a condition holds."""
    if condition is None:
        return lanes
    mask = writer.spread(condition, lanes.width)
    mask = writer.binary("and", mask, lanes.active) if lanes.active else mask
    return Lanes(lanes.variable, lanes.width, lanes.count, mask)

"""Write a program as the source of a Triton kernel.

A launch gets one table: each tensor's row as `program.HEADER` describes it, followed by the bit
patterns of `uniforms`, which the host works out in float64.
"""

from __future__ import annotations

from collections.abc import Iterator
from textwrap import indent

from ..codecs import CODES
from ..expr import ARITHMETIC, Expr, in_order
from ..noise import SALTS, multiplier
from ..program import HEADER, MASTER_CODECS, Input, Program

ROUNDS = 8
"""Blocks that a program updates for each search of the table. More than one at a time would take
so many registers that too few warps are left to hide the memory's latency."""
UPDATE_WARPS = 1
"""A block's extremes then need no shared memory."""
TILE = (128, 256)
TILE_STEP = 16
REDUCTION_WARPS = 4

ELEMENTS = {"float32": ("tl.float32", 4), "bfloat16": ("tl.int16", 2), "float16": ("tl.int16", 2)}
_BYTES = ("tl.int8", 1)
_OPERATIONS = {
    **{op: f"{{}} {op} {{}}" for op in ARITHMETIC},
    "/": "divide({}, {})",  # Triton's own division and root are approximate
    "sqrt": "root({})",
    "if_large": "{}",
    "neg": "as_float(as_bits({}) ^ SIGN)",
    "abs": "tl.abs({})",
    "where": "tl.where({}, {}, {})",
    "rough_rcbrt": "rough_rcbrt({})",
}

# `vector` is 1, or VECTOR where every address and every row's length is a multiple of it.
_START = """\
def kernel(table: tl.tensor, tensors: tl.tensor, vector: tl.constexpr):
    row = locate(table, tensors, {width})
    unit = tl.program_id(0) - tl.load(row).to(tl.int32)
    rows = tl.load(row + {rows})
    columns = tl.multiple_of(tl.load(row + {columns}), vector)
    per_row = ((columns + (BLOCK - 1)) // BLOCK).to(tl.int32)
"""
_UPDATE = f"""\
seed = tl.load(row + {HEADER.index("seed")}).to(tl.int32)
stride = scrambled(seed + {SALTS[0]})
origin = scrambled(seed + {SALTS[1]})
origin += tl.load(row + {HEADER.index("offset")}).to(tl.int32) * stride
zero = tl.load(table).to(tl.int32)  # where the first tensor begins
within = tl.arange(0, BLOCK)
number = unit * {ROUNDS}
"""
_PARTS_OF_ROWS = f"""\
end = tl.minimum(number + {ROUNDS}, rows.to(tl.int32) * per_row)
line = number // per_row
stripe = number - line * per_row
start = line.to(tl.int64) * columns + stripe.to(tl.int64) * BLOCK
last_count = (columns - (per_row - 1).to(tl.int64) * BLOCK).to(tl.int32)
while number < end:
    ends_line = stripe == per_row - 1
    left = stripe.to(tl.int64) * BLOCK
    count = tl.multiple_of(tl.where(ends_line, last_count, BLOCK), vector)
    mask = within < count
"""
_NEXT_BLOCK = """\
number += 1
start += count
line += ends_line.to(tl.int32)
stripe = tl.where(ends_line, 0, stripe + 1)
"""
_BANDS = f"""\
band = tl.multiple_of(tl.load(row + {HEADER.index("band")}), vector)
end = tl.minimum(number + {ROUNDS}, ((rows * columns + band - 1) // band).to(tl.int32))
width = columns.to(tl.int32)
height = band.to(tl.int32) // width
column = within % width
while number < end:
    start = number.to(tl.int64) * band
    line = number.to(tl.int64) * height + within // width
    count = tl.multiple_of(tl.minimum(rows * columns - start, band).to(tl.int32), vector)
    mask = within < count
"""
_REDUCTION = """\
within = tl.arange(0, BLOCK)[None, :]
band = unit // per_row
stripe = unit - band * per_row
left = stripe.to(tl.int64) * BLOCK
total = tl.full(({step}, BLOCK), {start}, {dtype})
for turn in range({turns}):
    line = band * {height} + turn * {step} + tl.arange(0, {step})[:, None]
    live = line < rows
    count = tl.where(live, tl.minimum(columns - left, BLOCK).to(tl.int32), 0) // vector * vector
    mask = within < count
    start = line.to(tl.int64) * columns + left
"""
# The start, its type, a term, two totals joined, a total reduced along an axis. Maxima are taken
# of integers, with NaN on top, because Triton's maximum of floats skips it.
_HOW = {
    "sum": ("0.0", "tl.float32", "{0}", "{} + {}", "tl.sum({}, {})"),
    "max": (
        "SIGN",
        "tl.int32",
        "tl.where({0} != {0}, NAN, ordered(as_bits({0})))",
        "tl.maximum({}, {})",
        "as_float(ordered(tl.max({}, {})))",
    ),
}


def uniforms(program: Program) -> list[Expr]:
    """The uniform values that are combined with elements, and so must be passed to the kernel."""
    used = [a for n in in_order(program.results) if not n.uniform for a in n.args] + program.results
    return list({id(a): a for a in used if isinstance(a, Expr) and a.uniform}.values())


def parts(program: Program) -> Iterator[tuple[str, str, int]]:
    """For each input address in a row: its variable, its type, and the bytes in an element.

    The last is 0 for a part that is never accessed in vectors.
    """
    for number, item in enumerate(program.inputs):
        first, _, rest = item.codec.partition("+")
        dtype, size = ELEMENTS.get(first, _BYTES)
        single = item.along in ("rows", "nothing") or item.codec == "bits" or _in_nibbles(item)
        yield f"data{number}", dtype, 0 if single else size
        if item.codec in CODES:
            yield f"scales{number}", "tl.int32", 0
        elif rest:
            yield f"rest{number}", f"tl.int{rest}", int(rest) // 8
    if program.reduces:
        yield from ((name, "tl.float32", 0) for name in ("by_row", "by_column"))


def kernel_source(program: Program) -> str:
    numbers = uniforms(program)
    names = {id(node): f"u{index}" for index, node in enumerate(numbers)}
    setup = [
        f"{name} = pointer(row + {column}, {dtype}, {f'vector * {size}' if size else 1})"
        for column, (name, dtype, size) in enumerate(parts(program), len(HEADER))
    ]
    for column, node in enumerate(numbers, program.width):
        bits = f"tl.load(row + {column}).to(tl.int32)"
        value = f"{bits} != 0" if node.is_condition else f"as_float({bits})"
        setup.append(f"{names[id(node)]} = {value}")

    body = list(_evaluate(program, names))
    results = [f"tl.broadcast({names[id(result)]}, mask)[0]" for result in program.results]
    if program.reduces:
        head, inside, tail = _reduce(program, results[0])
    else:
        head, then = (_BANDS, "number += 1") if program.banded else (_PARTS_OF_ROWS, _NEXT_BLOCK)
        head = _UPDATE + head
        inside, tail = [*_store(program, results), *then.splitlines()], []
    lines = [*setup, *head.splitlines(), *(f"    {line}" for line in body + inside), *tail]
    places = {name: HEADER.index(name) for name in ("rows", "columns")}
    start = _START.format(width=program.width + len(numbers), **places)
    return start + indent("\n".join(lines), "    ") + "\n"


def _evaluate(program: Program, names: dict[int, str]) -> Iterator[str]:
    inputs = {item.name: (number, item) for number, item in enumerate(program.inputs)}
    nodes = [node for node in in_order(program.results) if not node.uniform]
    for index, node in enumerate(sorted(nodes, key=lambda node: node.op != "input")):
        names[id(node)] = f"v{index}"
        if node.op == "input":
            yield f"v{index} = {_load(*inputs[node.args[0]], program)}"
        else:
            yield f"v{index} = " + _OPERATIONS[node.op].format(*(names[id(a)] for a in node.args))


def _scales(number: int, item: Input) -> str:
    return f"scales{number} + number.to(tl.int64) * {CODES[item.codec].scales_per_block}"


def _bit_row(number: int) -> str:
    return f"data{number} + line.to(tl.int64) * ((columns + 7) >> 3)"


def _in_nibbles(item: Input) -> bool:
    return item.codec in CODES and CODES[item.codec].per_byte == 2


def _nibbles(number: int, program: Program) -> str:
    """The address of the block's first byte."""
    if program.banded:
        return f"data{number} + number.to(tl.int64) * ((band + 1) >> 1)"
    return f"data{number} + line.to(tl.int64) * ((columns + 1) >> 1) + (left >> 1)"


def _load(number: int, item: Input, program: Program) -> str:
    if item.along == "nothing":
        return f"tl.load(data{number})"
    if item.along == "rows":
        live = ", live, 1.0" if program.reduces else ", mask, 1.0" * program.banded
        return f"tl.load(data{number} + line{live})"
    if item.codec == "bits":
        where = ", column" if program.banded else " + (left >> 3), within"
        return f"load_bits({_bit_row(number)}{where}, mask)"
    at = "(start) + within"
    if item.along == "columns":
        at = "column" if program.banded else "(left + line * 0) + within"
    raw = f"tl.load(data{number} + {at}, mask, 0)"
    if item.codec in CODES:
        raw = f"load_nibbles({_nibbles(number, program)}, mask)" if _in_nibbles(item) else raw
        return f"decode_{item.codec}({raw}, {_scales(number, item)}, zero)"
    if item.codec in MASTER_CODECS:
        dtype, _, bits = item.codec.partition("+")
        rest = f"tl.load(rest{number} + {at}, mask, 0).to(tl.int32) << {16 - int(bits)}"
        return f"decode_master({raw}, {rest}, {dtype == 'float16'})"
    return raw if item.codec == "float32" else f"decode_{item.codec}({raw})"


def _store(program: Program, results: list[str]) -> Iterator[str]:
    yield "word = within * stride + (start.to(tl.int32) * stride + origin)"
    yield "tl.debug_barrier()"  # one thread may write what another has to read first
    for lane, (item, values) in enumerate(zip(program.written, results, strict=True)):
        number = program.inputs.index(item)
        noise = f"high_half(word * {multiplier(lane)})"
        if item.codec in CODES:
            values = f"encode_{item.codec}({values}, {noise}, {_scales(number, item)}, mask, zero)"
        elif item.codec in MASTER_CODECS:
            dtype, _, bits = item.codec.partition("+")
            noise = f"{noise} >> 8" if bits == "8" else "zero"
            yield f"weight, wide = encode_master({values}, {noise}, {dtype == 'float16'})"
            values, rest = "weight", f"(wide >> {16 - int(bits)}).to(tl.int{bits})"
            yield f"tl.store(rest{number} + start + within, {rest}, mask)"
        elif item.codec not in ("float32", "bits"):
            values = f"encode_{item.codec}({values}, {noise})"
        if item.codec == "bits" and program.banded:
            yield f"store_band_bits({_bit_row(number)}, column, width, {values}, mask)"
        elif item.codec == "bits":
            yield f"store_bits({_bit_row(number)} + (left >> 3), {values}, count)"
        elif _in_nibbles(item):
            yield f"store_nibbles({_nibbles(number, program)}, {values}, count)"
        else:
            yield f"tl.store(data{number} + start + within, {values}, mask)"


def _reduce(program: Program, result: str) -> tuple[str, list[str], list[str]]:
    assert program.reduces
    by_row, by_column = program.reduces
    inside, tail = [f"values = {result}"], []
    if by_row:
        start, _, term, _, along = _HOW[by_row]
        reduced = along.format(f"tl.where(mask, {term.format('values')}, {start})", 1)
        inside.append(f"tl.store(by_row + stripe * rows + line, {reduced}[:, None], live)")
    start, dtype, term, join, along = _HOW[by_column or "sum"]
    if by_column:
        terms = f"tl.where(mask, {term.format('values')}, {start})"
        inside.append(f"total = {join.format('total', terms)}")
        reduced = along.format("total", 0) + "[None, :]"
        where = "by_column + band * columns + left + within"
        tail.append(f"tl.store({where}, {reduced}, left + within < columns)")
    sizes = {"height": TILE[0], "step": TILE_STEP, "turns": TILE[0] // TILE_STEP}
    return _REDUCTION.format(start=start, dtype=dtype, **sizes), inside, tail

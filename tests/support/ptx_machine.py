"""Executes compiled PTX on CPU tensors, to expose races and stray or misaligned accesses.

Each warp runs alone until its next barrier, the most lopsided schedule a GPU could choose.
This machine has not been checked against hardware.
"""

import itertools
import operator
import re

import numpy as np
import torch

LANES = np.arange(32)
POISON = 0xA5A5A5A5A5A5A5A5
STATEMENT = re.compile(r"(?:@(?P<guard>!?%\w+)\s+)?(?P<op>[\w.:]+)\s*(?P<operands>.*);")
OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*")
ELEMENTWISE = {
    "mov": lambda a: a,
    "add": operator.add,
    "sub": operator.sub,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "min": np.fmin,
    "max": np.fmax,
    "abs": np.abs,
    "neg": np.negative,
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else a // b,
    "rem": np.fmod,
    "fma": lambda a, b, c: (a.astype(np.longdouble) * b + c).astype(a.dtype),
}


class MemoryFault(AssertionError):
    pass


def dtype_of(suffix):
    if suffix == "pred":
        return np.dtype("u1")
    kind = {"s": "i", "f": "f"}.get(suffix[0], "u")
    return np.dtype(f"{kind}{int(suffix[1:]) // 8}")


def parse(ptx):
    body = ptx[ptx.index(".reg", ptx.index(".entry")) : ptx.index("$L__func_end0")]
    program, labels = [], {}
    for raw in body.splitlines():
        line = raw.partition("//")[0].strip()
        if line.endswith(":"):
            labels[line[:-1]] = len(program)
        elif line and line[0] not in ".{}":
            found = STATEMENT.fullmatch(line)
            operands = [text.strip() for text in OPERAND.findall(found["operands"])]
            program.append((found["guard"], found["op"].replace("::cta", "").split("."), operands))
    return program, labels


def members(operand):
    return [name.strip() for name in operand.strip("{}").split(",")]


class Warp:
    def __init__(self, registers, memories):
        self.registers = {name: np.full(32, v, np.uint64) for name, v in registers.items()}
        self.memories = memories  # state space -> [(first address, bytes)]
        self.enabled = np.ones(32, bool)
        self.executed = []

    def read(self, operand, suffix):
        bits = self.registers.get(operand)
        if bits is None:
            if operand.startswith(("%", "_")):  # never written, or the sink
                value = POISON
            elif operand[:2] in ("0f", "0d"):
                value = int(operand[2:], 16)
            else:
                value = int(operand.removesuffix("U"), 0) % 2**64
            bits = np.full(32, value, np.uint64)
        dtype = dtype_of(suffix)
        bits = bits & np.uint64(1) if suffix == "pred" else bits
        return bits.astype(f"u{dtype.itemsize}").view(dtype)

    def write(self, name, values):
        values = np.ascontiguousarray(values)
        whole = values.astype(np.int64) if values.dtype.kind == "i" else values
        bits = whole.view(f"u{whole.itemsize}").astype(np.uint64)
        self.registers[name] = np.where(self.enabled, bits, self.read(name, "b64"))

    def run(self, program, labels):
        """Yields at every barrier."""
        counter = 0
        while True:
            guard, op, operands = program[counter]
            counter += 1
            self.executed.append(op)
            self.enabled = np.ones(32, bool)
            if guard:
                self.enabled = (self.read(guard.lstrip("!"), "pred") == 1) != guard.startswith("!")
            if op[0] == "ret":
                return
            if op[0] == "bar":
                yield True
            elif op[0] == "bra":
                assert len(set(self.enabled)) == 1, "divergent branches are not modelled"
                counter = labels[operands[0]] if self.enabled[0] else counter
            elif op[0] in ("ld", "st"):
                self.access(op, operands)
            elif op[0] in ("ldmatrix", "stmatrix"):
                self.access_matrices(op, operands)
            elif op[0] == "mov" and operands[0].startswith("{"):
                names = members(operands[0])
                whole = self.read(operands[1], op[-1])
                pieces = whole.view(f"u{whole.itemsize // len(names)}").reshape(32, -1)
                for name, piece in zip(names, pieces.T, strict=True):
                    self.write(name, piece)
            else:
                self.write(operands[0], self.compute(op, operands[1:]))

    def access(self, op, operands):
        names, address = operands if op[0] == "ld" else reversed(operands)
        names, dtype = members(names), dtype_of(op[-1])
        base, _, offset = address.strip("[] ").partition("+")
        if op[1] == "param":
            self.write(names[0], self.read(base, op[-1]))
            return
        starts = self.read(base.strip(), "s32" if op[1] == "shared" else "s64").astype(np.int64)
        starts = starts[self.enabled] + int(offset or 0)
        if not starts.size:
            return
        width = dtype.itemsize * len(names)
        if (starts % width).any():
            raise MemoryFault(f"misaligned {'.'.join(op)}")
        for first, memory in self.memories[op[1]]:
            if first <= starts.min() and starts.max() + width <= first + memory.size:
                break
        else:
            raise MemoryFault(f"{'.'.join(op)} out of bounds")
        where = (starts - first)[:, None] + np.arange(width)
        values = np.stack([self.read(name, op[-1]) for name in names], 1)
        if op[0] == "st":
            memory[where] = values[self.enabled].view(np.uint8)
        else:
            values[self.enabled] = memory[where].view(dtype)
            for name, column in zip(names, values.T, strict=True):
                self.write(name, column)

    def access_matrices(self, op, operands):
        """Lane 8 m + r points at row r of matrix m, whose four words go with lanes 4 r onwards."""
        assert "trans" not in op
        names, address = operands if op[0] == "ldmatrix" else reversed(operands)
        base, _, offset = address.strip("[] ").partition("+")
        rows = self.read(base.strip(), "s32") + int(offset or 0)
        words = self.memories["shared"][0][1].view(np.uint32)
        for matrix, name in enumerate(members(names)):
            where = rows[8 * matrix + LANES // 4] // 4 + LANES % 4
            if op[0] == "stmatrix":
                words[where] = self.read(name, "b32")
            else:
                self.write(name, words[where])

    def compute(self, op, sources):
        name, suffix = op[0], op[-1]
        if sources[0].startswith("{"):
            names = members(sources[0])
            pieces = [self.read(n, f"b{int(suffix[1:]) // len(names)}") for n in names]
            return np.stack(pieces, 1).view(dtype_of(suffix))[:, 0]
        values = [self.read(source, suffix) for source in sources]
        a = values[0]
        if name in ELEMENTWISE:
            assert "NaN" not in op
            return ELEMENTWISE[name](*values)
        if name in ("mul", "mad"):
            return self.multiply(op, sources, values)
        if name == "setp":
            unordered = (a != a) | (values[1] != values[1])
            if op[1] in ("nan", "num"):
                return (unordered == (op[1] == "nan")).astype("u1")
            holds = getattr(operator, op[1][:2])(a, values[1])
            return np.where(unordered, op[1].endswith("u"), holds).astype("u1")
        if name == "selp":
            return np.where(self.read(sources[2], "pred"), a, values[1])
        if name == "cvt":
            return a.astype(dtype_of(op[-2]))
        if name == "not":
            return a ^ np.uint8(1) if suffix == "pred" else ~a
        if name in ("shl", "shr"):
            distance = self.read(sources[1], "u32").astype(a.dtype)
            return a << distance if name == "shl" else a >> distance
        if name == "bfe":
            spare = 8 * a.itemsize - int(sources[2])
            return (a << (spare - int(sources[1]))) >> spare
        if name == "popc":
            return np.array([int(bits).bit_count() for bits in a], np.uint32)
        if name == "prmt":
            pool = np.stack(values[:2], 1).view(np.uint8)
            picks = (values[2][:, None] >> np.arange(0, 16, 4, dtype=np.uint32)) & 15
            chosen = np.take_along_axis(pool, (picks & 7).astype(np.intp), 1)
            return np.where(picks < 8, chosen, (chosen >> 7) * np.uint8(255)).view(np.uint32)[:, 0]
        if op[:3] == ["shfl", "sync", "bfly"]:
            return a[LANES ^ values[1]]
        if op[:3] == ["shfl", "sync", "idx"] and sources[2] == "31":
            return a[values[1] & 31]
        if op[:3] == ["redux", "sync", "add"]:
            return np.full(32, a.sum(dtype=a.dtype))
        raise NotImplementedError(".".join(op))

    def multiply(self, op, sources, values):
        suffix, bits = op[-1], int(op[-1][1:])
        a, b = values[:2]
        if "hi" in op:
            pairs = zip(a.tolist(), b.tolist(), strict=True)
            product = np.array([x * y >> bits for x, y in pairs], a.dtype)
        else:
            suffix = f"{suffix[0]}{2 * bits}" if "wide" in op else suffix
            product = a.astype(dtype_of(suffix)) * b.astype(dtype_of(suffix))
        return product + self.read(sources[2], suffix) if op[0] == "mad" else product


def bits_of(argument):
    if isinstance(argument, float):
        return int(np.float32(argument).view(np.uint32))
    return argument.data_ptr() if torch.is_tensor(argument) else argument


def execute(compiled, grid, args, backwards):
    """Run one launch in place on the tensors among `args`. Gives the last block's instructions."""
    program, labels = parse(compiled.asm["ptx"])
    kinds = compiled.src.signature.values()
    passed = [arg for arg, kind in zip(args, kinds, strict=True) if kind != "constexpr"]
    tensors = [arg for arg in passed if torch.is_tensor(arg)]
    spans = [(t.data_ptr(), t.detach().view(-1).view(torch.uint8).numpy()) for t in tensors]
    values = [bits_of(arg) for arg in passed]
    registers = {f"{compiled.name}_param_{i}": value for i, value in enumerate(values)}
    direction = -1 if backwards else 1
    for block in list(itertools.product(*map(range, (*grid, 1, 1)[:3])))[::direction]:
        place = {f"%ctaid.{axis}": index for axis, index in zip("xyz", block, strict=True)}
        place["%nctaid.x"] = grid[0]
        shared = np.full(compiled.metadata.shared, 0xFF, np.uint8)
        memories = {"global": spans, "shared": [(0, shared)]}
        warps = [
            Warp({**registers, **place, "global_smem": 0, "%tid.x": LANES + 32 * w}, memories)
            for w in range(compiled.metadata.num_warps)[::direction]
        ]
        running = [warp.run(program, labels) for warp in warps]
        with np.errstate(all="ignore"):
            while running:
                running = [warp for warp in running if next(warp, False)]
    return [op for warp in warps for op in warp.executed]

"""Random graphs with broadcasts, fan-out and dims that are 1, against finite differences."""

import random

import numpy as np
import pytest
from gradient_oracles import Case, check_gradients


class RandomGraph:
    """Grows a graph of smooth operators. Each step may read any earlier value."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.shapes = {}
        self.inputs = {}
        self.nodes = []
        self.add_variable(self.random.choices([1, 2, 3], k=self.random.randint(1, 3)))
        steps = [self.unary, self.binary, self.binary, self.reduce, self.matmul, self.rearrange]
        for _ in range(10):
            name = self.random.choice(list(self.shapes)[-4:])
            self.random.choice(steps)(name, self.shapes[name])

    def case(self):
        read = " ".join(node.split("=", 1)[1] for node in self.nodes)
        leaves = [name for name in self.shapes if name not in read]
        return Case("\n".join(self.nodes), outputs=" ".join(leaves), tolerance=3e-4, **self.inputs)

    def add_input(self, initial, value):
        name = f"{initial}{len(self.inputs):02}"
        self.inputs[name] = value
        return name

    def add_variable(self, shape):
        name = self.add_input(self.random.choice("xxW"), tuple(shape))
        self.shapes[name] = tuple(shape)
        return name

    def add_node(self, op, inputs, shape):
        name = f"v{len(self.nodes):02}"
        self.nodes.append(f"{name} = {op}({', '.join(inputs)})")
        self.shapes[name] = tuple(shape)
        return name

    def broadcastable_to(self, shape):
        suffix = shape[self.random.randint(0, len(shape)) :]
        return [self.random.choice([1, size if size > 1 else 2]) for size in suffix]

    def unary(self, x, shape):
        ops = ["Tanh", "Sin", "Neg", "Sigmoid", "Identity", *(["Softmax"] if shape else [])]
        self.add_node(self.random.choice(ops), [x], shape)

    def binary(self, x, shape):
        def fits(other):
            return all(
                1 in (a, b) or a == b for a, b in zip(shape[::-1], other[::-1], strict=False)
            )

        if self.random.random() < 0.4:
            other = self.add_variable(self.broadcastable_to(shape))
        else:
            other = self.random.choice([name for name, s in self.shapes.items() if fits(s)])
        result = np.broadcast_shapes(shape, self.shapes[other])
        op = self.random.choice(["Add", "Sub", "Mul", "Sum"])
        self.add_node(op, self.random.sample([x, other], 2), result)

    def reduce(self, x, shape):
        axes = self.random.sample(range(len(shape)), self.random.randint(0, len(shape)))
        keep = self.random.random() < 0.5
        op = self.random.choice(["ReduceSum", "ReduceMean"])
        result = np.zeros(shape).sum(tuple(axes) or None, keepdims=keep).shape
        self.add_node(f"{op}<keepdims={keep:d}>", [x, self.add_input("axes", axes)], result)

    def matmul(self, x, shape):
        if not shape:
            return self.unary(x, shape)
        other = [*self.broadcastable_to(shape[:-2]), shape[-1], self.random.randint(1, 3)]
        result = (np.zeros(shape) @ np.zeros(other)).shape
        return self.add_node("MatMul", [x, self.add_variable(other)], result)

    def rearrange(self, x, shape):
        if not shape:
            return self.add_node("Unsqueeze", [x, self.add_input("axes", [0])], [1])
        axis = self.random.randrange(len(shape))
        order = self.random.sample(range(len(shape)), len(shape))
        array = np.zeros(shape)
        op, inputs, result = self.random.choice(
            [
                (f"Transpose<perm={order}>", [], array.transpose(order)),
                (f"Concat<axis={axis}>", [x], np.concatenate([array, array], axis)),
                (f"Gather<axis={axis}>", [[0, -1, 0]], array.take([0, -1, 0], axis)),
                ("Slice", [[-1], [99], [axis]], array.take([-1], axis)),
                ("Reshape", [[0, -1]], array.reshape(shape[0], -1)),
            ]
        )
        names = [self.add_input("c", v) if isinstance(v, list) else v for v in inputs]
        return self.add_node(op, [x, *names], result.shape)


@pytest.mark.parametrize("seed", range(60))
def test_random_graph(seed, tmp_path):
    check_gradients(RandomGraph(seed).case(), tmp_path)

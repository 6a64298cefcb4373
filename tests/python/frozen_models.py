"""Models whose frozen part is worth caching, and the plain path to hold the cache against."""

import shutil

import numpy as np
from support import build_model, normal

TOKENS, WIDTH, INNER = 8, 16, 3000
HIDING = """
    real = Cast<to=1>(mask)  one = Constant<value_float=1.0>()  low = Constant<value_float=-1e4>()
    hidden = Sub(one, real)  row = Mul(hidden, low)  bias = Unsqueeze(row, second)"""


def text_model(
    bias=HIDING, after="e = Identity(d)", ending="y = MatMul(h, head)", output="n, t, 4"
):
    """One attention, and a wide layer."""
    graph = f"""g (int64[n, t] ids, int64[n, t] mask) => (float[{output}] y) {{
        second = Constant<value_ints=[1]>()  x = Gather(table, ids)  {bias}
        q = MatMul(x, query)  k = Transpose<perm=[0, 2, 1]>(x)  scores = MatMul(q, k)
        biased = Add(scores, bias)  chances = Softmax(biased)  d = MatMul(chances, x)  {after}
        f = MatMul(e, up)  g = Tanh(f)  h = MatMul(g, down)  {ending} }}"""
    shapes = {"table": (TOKENS, WIDTH), "query": (WIDTH, WIDTH), "head": (WIDTH, 4)}
    shapes |= {"up": (WIDTH, INNER), "down": (INNER, WIDTH)}
    weights = {name: normal(*shape) / shape[0] ** 0.5 for name, shape in shapes.items()}
    return build_model(graph, weights)


def padded(texts, width, names=("ids", "mask", "labels")):
    """What the padding holds differs with the width."""
    ids, mask = np.full((len(texts), width), width % TOKENS), np.zeros((len(texts), width), int)
    for row, text in enumerate(texts):
        ids[row, : len(text)], mask[row, : len(text)] = text, 1
    return dict(zip(names, (ids, mask, np.where(mask, ids % 4, -100))))


def without_features(folder):
    plain = shutil.copytree(folder, folder.with_name("plain"))
    (plain / "features_model.onnx").unlink()
    return plain

"""Scripts written for onnxblock, which run as they are on either implementation.

As a program, in the environment of onnxruntime-training: runs each script on both, trains the
artifacts for ten steps, and pickles what came out into the given folder.
"""

import importlib
import os
import pickle
import sys
import traceback
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

SCRIPTS = {}
STEPS = 10
BATCH, FEATURES, CLASSES = 6, 4, 3
WEIGHTS = {"w1": (5, FEATURES), "b1": (5,), "w2": (CLASSES, 5), "b2": (CLASSES,)}
ALL = list(WEIGHTS)


def script(function):
    """Each script gets the two modules, and writes artifacts into the working directory."""
    SCRIPTS[function.__name__] = function
    return function


def network(opset=14, outputs="float[batch, 3] y"):
    model = onnx.parser.parse_model(f"""<ir_version: 7, opset_import: ["": {opset}]>
        g (float[batch, 4] x) => ({outputs}) {{
            h = Gemm<transB = 1>(x, w1, b1)
            hidden = Tanh(h)
            y = Gemm<transB = 1>(hidden, w2, b2)
        }}""")
    random = np.random.default_rng(0)
    for name, shape in WEIGHTS.items():
        array = random.normal(scale=0.5, size=shape).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def built_in(loss, optimizer):
    def run(artifacts, onnxblock):
        artifacts.generate_artifacts(
            network(), ALL, [], artifacts.LossType[loss], artifacts.OptimType[optimizer]
        )

    return run


for loss in ("MSELoss", "CrossEntropyLoss", "BCEWithLogitsLoss", "L1Loss"):
    for optimizer in ("AdamW", "SGD"):
        SCRIPTS[f"{loss}-{optimizer}"] = built_in(loss, optimizer)


@script
def frozen_layer_by_path(artifacts, onnxblock):
    onnx.save(network(), "model.onnx")
    artifacts.generate_artifacts(
        "model.onnx",
        requires_grad=["w2", "b2"],
        frozen_params=["w1"],
        loss=onnxblock.loss.CrossEntropyLoss(reduction="sum", ignore_index=1),
        optimizer=artifacts.OptimType.AdamW,
        additional_output_names=["y"],
    )


@script
def nominal_checkpoint(artifacts, onnxblock):
    artifacts.generate_artifacts(
        network(),
        requires_grad=["b1", "w2"],
        frozen_params=["w1", "b2"],
        loss=artifacts.LossType.MSELoss,
        optimizer=artifacts.OptimType.AdamW,
        nominal_checkpoint=True,
    )


@script
def clipped_adamw_without_bias_correction(artifacts, onnxblock):
    clip = onnxblock.optim.ClipGradNorm(0.1)
    optimizer = onnxblock.optim.AdamW(False, (0.8, 0.9), 1e-3, 0.1, clip)
    artifacts.generate_artifacts(network(), ALL, [], onnxblock.loss.L1Loss("sum"), optimizer)


@script
def clipped_sgd_with_weighted_bce(artifacts, onnxblock):
    weight, pos_weight = np.float32([[1, 2, 0.5], [3, 1, 0.25]])
    loss = onnxblock.loss.BCEWithLogitsLoss(weight=weight, pos_weight=pos_weight)
    optimizer = onnxblock.optim.SGD(onnxblock.optim.ClipGradNorm(0.1))
    artifacts.generate_artifacts(network(opset=11), ALL, [], loss, optimizer)


@script
def optimizer_subclass(artifacts, onnxblock):
    class HalvedRate(onnxblock.ForwardBlock):
        def build(self, parameters):
            assert [tensor.name for tensor in parameters[0]] == ALL
            inputs = self.base.graph.input
            inputs.append(helper.make_tensor_value_info("learning_rate", 1, [1]))
            inputs.append(helper.make_tensor_value_info("step", 7, [1]))
            sequences = ["params", "gradients", "first_order_moments", "second_order_moments"]
            inputs.extend(helper.make_tensor_sequence_value_info(s, 1, None) for s in sequences)
            rate = onnxblock.blocks.Mul()("learning_rate", onnxblock.blocks.Constant(0.5)())
            flag = onnxblock.optim.optim.AdamWOptimizer(eps=1e-4)(rate, "step", *sequences)
            self.base.graph.output.append(helper.make_tensor_value_info(flag, 9, [1]))
            return flag

    artifacts.generate_artifacts(network(), ALL, [], artifacts.LossType.MSELoss, HalvedRate())


@script
def weighted_sum_over_two_outputs(artifacts, onnxblock):
    blocks = onnxblock.blocks

    class TwoTerms(onnxblock.Block):
        def build(self, scores, hidden):
            first = onnxblock.loss.CrossEntropyLoss()(scores, labels_name="classes")
            second = onnxblock.loss.MSELoss()(hidden, target_name="features")
            # A Constant block has the shape [1], which onnxblock cannot sum to a scalar.
            self.base.graph.initializer.append(helper.make_tensor("share", 1, [], [0.3]))
            return blocks.Add()(first, blocks.Mul()("share", second))

    model = network(outputs="float[batch, 3] y, float[batch, 5] hidden")
    artifacts.generate_artifacts(model, ALL, [], TwoTerms(), artifacts.OptimType.SGD)


@script
def subclass_that_appends_nodes(artifacts, onnxblock):
    blocks = onnxblock.blocks

    class Robust(onnxblock.Block):
        def build(self, prediction):
            error = blocks.Sub()(prediction, blocks.InputLike(prediction)("wanted"))
            # In opset 14, as the model is, the axes are an attribute.
            self.base.graph.node.append(helper.make_node("ReduceMean", [error], ["row"], axes=[1]))
            bounded = blocks.Clip(-0.9, 0.9)(blocks.Div()("row", blocks.Constant(2.0)()))
            odds = blocks.Sigmoid()(blocks.Neg()(blocks.Abs()(bounded)))
            return blocks.ReduceSum(keepdims=False)(blocks.Pow(2.0)(blocks.Log()(odds)))

    artifacts.generate_artifacts(
        network(), ALL, [], Robust(), artifacts.OptimType.AdamW, loss_input_names=["y"]
    )


@script
def training_block_with_a_new_head(artifacts, onnxblock):
    class Head(onnxblock.ForwardBlock):
        def build(self, name):
            is_ours = onnxblock.__name__.startswith("onnxgrad")
            start = {"start": "normal"} if is_ours else {}  # onnxblock knows no other.
            return onnxblock.blocks.Linear(CLASSES, CLASSES, alpha=0.5, **start)(name)

    class Trainer(onnxblock.TrainingBlock):
        def build(self, scores):
            return onnxblock.loss.CrossEntropyLoss()(scores), scores

    np.random.seed(0)
    head, trainer = Head(), Trainer()
    with onnxblock.base(network(opset=18)):
        scores = head("y")
    model = head.to_model_proto()
    for tensor in model.graph.initializer:
        trainer.requires_grad(tensor.name)
    trainer.requires_grad("w1", False)
    with onnxblock.base(model):
        trainer(scores)
    for kind, built in zip(("training", "eval"), trainer.to_model_proto()):
        onnx.save(built, f"{kind}_model.onnx")
    onnxblock.save_checkpoint(trainer.parameters(), "checkpoint")
    optimizer = onnxblock.optim.AdamW(clip_grad=onnxblock.optim.ClipGradNorm(0.5))
    with onnxblock.empty_base():
        optimizer(trainer.parameters())
    onnx.save(optimizer.to_model_proto(), "optimizer_model.onnx")


def _feed(value):
    tensor = value.type.tensor_type
    shape = [dim.dim_value or BATCH for dim in tensor.shape.dim]
    random = np.random.default_rng(list(value.name.encode()))
    if tensor.elem_type == onnx.TensorProto.INT64:
        return random.integers(CLASSES, size=shape)
    return random.random(shape, np.float32)


def _train():
    from onnxruntime.training.api import CheckpointState, Module, Optimizer

    def load(checkpoint):
        state = CheckpointState.load_checkpoint(checkpoint)
        return state, Module("training_model.onnx", state, "eval_model.onnx")

    def outputs():
        results = module(*feeds)
        return [np.array(r) for r in (results if isinstance(results, tuple) else [results])]

    state, module = load("checkpoint")
    if os.path.exists("nominal_checkpoint"):
        values = module.get_contiguous_parameters(trainable_only=False)
        state, module = load("nominal_checkpoint")
        module.copy_buffer_to_parameters(values, trainable_only=False)
    optimizer = Optimizer("optimizer_model.onnx", module)
    optimizer.set_learning_rate(0.05)
    graphs = {k: onnx.load(f"{k}_model.onnx").graph for k in ("training", "eval", "optimizer")}
    inputs = {value.name: value for value in graphs["training"].input}
    feeds = [_feed(inputs[name]) for name in module.input_names()]
    losses = []
    for _ in range(STEPS):
        losses.append(outputs()[0])
        optimizer.step()
        module.lazy_reset_grad()
    module.eval()
    return {
        "inputs": {kind: [value.name for value in graph.input] for kind, graph in graphs.items()},
        "later_outputs": [value.name for value in graphs["training"].output[1:]],
        "losses": np.array(losses),
        "evaluation": outputs(),
        "weights": [np.array(state.parameters[n].data) for n in inputs if n in state.parameters],
    }


def _main(folder):
    results = {}
    for package in ("onnxruntime.training", "onnxgrad"):
        modules = [importlib.import_module(f"{package}.{m}") for m in ("artifacts", "onnxblock")]
        for name, run in SCRIPTS.items():
            (folder / package / name).mkdir(parents=True)
            os.chdir(folder / package / name)
            try:
                run(*modules)
                results[package, name] = _train()
            except Exception:
                results[package, name] = traceback.format_exc()
    (folder / "results.pickle").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    _main(Path(sys.argv[1]).absolute())

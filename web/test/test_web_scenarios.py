"""onnxgrad-web replays the table of scenarios."""

import functools

import pytest
from remote import WebError
from scenarios import SCENARIOS, Refused


def refusing(call, *arguments, **named):
    try:
        return call(*arguments, **named)
    except WebError as error:
        raise Refused(str(error)) from error


class WebDriver:
    def __init__(self, web, folder, checkpoint=None):
        options = {"checkpoint": checkpoint.read_bytes()} if checkpoint else {}
        self.session = refusing(web.create, folder, **options)
        self.reset, self.set_seed = self.session.lazyResetGrad, self.session.setSeed
        self.set_rate, self.gradient_norm = self.session.setLearningRate, self.session.gradientNorm
        self.computed = self.session.countComputedFeatures
        self.limit_cache = self.session.setCacheLimit

    def train(self, **feeds):
        return refusing(self.session.runTrainStep, feeds)["loss"]

    def evaluate(self, **feeds):
        return refusing(self.session.runEvalStep, feeds)["loss"]

    def predict(self, **feeds):
        return next(iter(refusing(self.session.predict, feeds).values()))

    def update(self, scale=1):
        refusing(self.session.runOptimizerStep, {"gradScale": scale})

    def schedule(self, *values):
        keys = "decay", "warmupSteps", "totalSteps", "learningRate"
        self.session.setSchedule(dict(zip(keys, values)))

    def save(self, path):
        path.write_bytes(self.session.saveCheckpoint())


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario(scenario, web, tmp_path):
    scenario(functools.partial(WebDriver, web), tmp_path)

"""--deploy of decoders and text models: their C, Python module, simulator and tables."""

import functools
import shutil

import numpy as np
import pytest

from rknn_legalize import UsageError, legalize
from sketches import decoders
from sketches.sketch import evaluate
from tests.programs import python_module, selftest
from tests.standin.board import Chip, compiled, run_on_board
from tests.test_decoders import sentences

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is absent")
LENGTH = 7  # so that the planes of the cache are padded
MODELS = {
    "crossing": functools.partial(decoders.decoder, "learned", crosses=True),
    "rotary": decoders.decoder,
    "offset": functools.partial(decoders.at_offset, LENGTH),
}


@pytest.fixture(scope="module")
def deployed_decoder(tmp_path_factory, toolkit_python):
    @functools.cache
    def deploy(name, platform):
        folder, model = tmp_path_factory.mktemp("decoder") / "board", MODELS[name]()
        options = {"max_length": LENGTH, "data": decoders.clips(model, 6, LENGTH + 2)}
        options |= {"accuracy": 12} if platform == "rv1106" else {}
        result = legalize(model, platform, deploy=folder, toolkit_python=toolkit_python, **options)
        assert result.report.fits, result.report.errors
        return result, folder

    return deploy


@pytest.mark.parametrize(
    ("name", "platform"),
    [("crossing", "rk3588"), ("rotary", "rk3566"), ("rotary", "rv1106"), ("offset", "rk3588")],
)
def test_c_gives_the_simulators_answers_in_a_closed_loop(name, platform, deployed_decoder, toolkit):
    result, folder = deployed_decoder(name, platform)
    outcome = run_on_board(selftest(result, folder), [result], toolkit)
    assert outcome.status == 0 and "PASSED" in outcome.output


class Watching(Chip):
    """Counts the values of its large inputs that differ from those of the last run."""

    changes = []

    def run(self, data):
        before, self.last = getattr(self, "last", self.feeds), dict(self.feeds)
        large = [
            name for name, array in self.feeds.items() if array.size >= LENGTH * decoders.WIDTH
        ]
        self.changes.append(sum((before[name] != self.feeds[name]).sum() for name in large))
        super().run(data)


def test_step_writes_one_row_and_stops_at_the_end(deployed_decoder, toolkit, tmp_path):
    result, folder = deployed_decoder("crossing", "rk3588")
    (source := tmp_path / "main.c").write_text(
        f"""#include "{folder}/model.h"
        static float keys[MODEL_HELD0_COUNT] = {{1}}, values[MODEL_HELD1_COUNT] = {{2}};
        static float first[MODEL_OUT0_COUNT], logits[MODEL_OUT0_COUNT];
        int main(void) {{
          struct model *model, *second;
          const int64_t token = 3, outside[] = {{{decoders.WORDS}, -1}};
          if (model_open(&model, "{folder}/model.rknn")) return 1;
          if (model_run(model, &token, logits) != MODEL_BAD_ARGUMENT) return 2;
          if (model_hold(model, keys, values)) return 3;
          for (int i = 0; i < 2; i++)
            if (model_run(model, &outside[i], logits) != MODEL_HOST_FAILED) return 4;
          for (int i = 0; i < MODEL_MAX_LENGTH; i++)
            if (model_position(model) != i || model_run(model, &token, i ? logits : first))
              return 5;
          if (model_run(model, &token, logits) != MODEL_FULL || logits[0] == first[0]) return 6;
          model_reset(model);
          if (model_run(model, &token, logits) || logits[0] != first[0]) return 7;
          if (model_share(&second, model) || model_hold(second, keys, values)) return 8;
          if (model_run(second, &token, logits) || logits[0] != first[0]) return 9;
          return model_close(second) || model_close(model);
        }}
        """
    )
    program = compiled([source, folder / "model.c"], tmp_path / "main")
    assert run_on_board([program], [result], toolkit, chip=Watching).status == 0
    assert 0 < max(Watching.changes[1:LENGTH]) <= 2 * decoders.LAYERS * decoders.WIDTH


def test_simulator_has_the_originals_ports(deployed_decoder):
    (result, _), model = deployed_decoder("rotary", "rk3566"), decoders.decoder()
    caches = [f"in{number}" for number in range(3, 7)]
    feeds = {name: np.zeros((1, decoders.HEADS, 0, decoders.DEPTH), "f") for name in caches}
    with result.simulator() as run:
        for position in range(LENGTH):
            feeds |= {"in0": np.array([[position]]), "in2": np.array([[position]])}
            feeds["in1"] = np.ones((1, position + 1), int)
            outputs = list(run(feeds).values())
            for got, want in zip(outputs, evaluate(model, feeds), strict=True):
                np.testing.assert_allclose(got, want, atol=0.05 * np.abs(want).max())
            with pytest.raises(UsageError, match="hide nothing"):
                run(feeds | {"in1": 0 * feeds["in1"]})
            feeds |= zip(caches, outputs[1:], strict=True)
        with pytest.raises(UsageError, match="must be below"):
            run(feeds)


def test_python_module_steps_as_the_simulator_does(deployed_decoder, toolkit, monkeypatch):
    result, folder = deployed_decoder("crossing", "rk3588")
    (clip,) = decoders.clips(MODELS["crossing"](), 1, LENGTH, seed=5)
    feeds = {f"in{n}": np.zeros((1, decoders.HEADS, 0, decoders.DEPTH), "f") for n in range(1, 5)}
    with (
        python_module(result, folder, toolkit, monkeypatch).Model() as model,
        result.simulator() as run,
    ):
        model.hold(clip["in5"], clip["in6"])
        for token in clip["in0"]:
            want, *grown = run(clip | feeds | {"in0": token}).values()
            np.testing.assert_allclose(model.run(token)[0], want, atol=1e-5)
            feeds = dict(zip(feeds, grown, strict=True))
        with pytest.raises(RuntimeError, match="no room"):
            model.run(token)


def test_table_is_mapped_from_a_file_that_must_be_its_own(toolkit_python, toolkit, tmp_path):
    options = {"input_shapes": {"sequence_length": 6}, "data": sentences(24), "accuracy": 20}
    folder = tmp_path / "board"
    result = legalize(
        decoders.encoder(), "rk3588", deploy=folder, toolkit_python=toolkit_python, **options
    )
    content, command = (file := folder / "model.weights").read_bytes(), selftest(result, folder)
    assert len(content) == result.report.host_weight_bytes < 2 * decoders.WORDS * decoders.WIDTH
    assert (folder / "model.c").stat().st_size < 30_000
    assert run_on_board(command, [result], toolkit).status == 0
    for damaged in (content[:-1], b"x" + content[1:]):
        file.write_bytes(damaged)
        outcome = run_on_board(command, [result], toolkit)
        assert outcome.status == 2 and "another model's" in outcome.output
    file.unlink()
    assert "cannot be read" in run_on_board(command, [result], toolkit).output

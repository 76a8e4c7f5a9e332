"""Counts the host's instructions for a stock Ultralytics detector on rv1106, under emulation.

    python -m benchmarks.camera --sdk DIR [--against OTHER/bin/rknn-legalize] MODEL.onnx PICTURES

The NPU computes nothing there, so its outputs are filled with the float answers for one picture.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

from benchmarks.runtime import instructions
from rknn_legalize import legalize
from rknn_legalize.emulator.machine import Emulator
from rknn_legalize.emulator.sdk import Sdk
from rknn_legalize.formats.pictures import read_picture
from rknn_legalize.ir.graph import Tensor
from rknn_legalize.options import Options
from sketches.judges.harness import through

PLATFORM, ANY_ACCURACY = "rv1106", 1  # dB: the host's work does not depend on it
LEAST_SCORES = (0.25, 0.6)  # the work depends on how many anchors pass
OPENING = """#include "%s/net.c"
static uint8_t pixels[1920 * 1080 * 3];
static float rows[NET_OUT0_COUNT];
%s
int main(int count, char **words) {
  struct net *net;
  FILE *file = fopen("outputs", "rb");
  if (net_open(&net, "%s/net.rknn")) return 2;
  for (int i = INPUTS; i < INPUTS + OUTPUTS; i++) {
    float *values = malloc(count_of(&ports[0][i]) * sizeof *values);
    if (!fread(values, sizeof *values, count_of(&ports[0][i]), file)) return 2;
    write_port(&net->chip.links[i], &ports[0][i], values);
  }
  for (unsigned i = 0; i < sizeof pixels; i++) pixels[i] = (uint8_t)(i * 2654435761u >> 24);
  %s;
  for (int run = 0; run < atoi(words[count - 1]); run++) { %s; }
  return 0;
}
"""
PLAIN_SUPPRESSION = """enum { A = %d, C = %d };
static float best[A];
static int kind[A], left[A];
static float overlap(int a, int b) {
  float side[2];
  for (int n = 0; n < 2; n++) {
    const float *centre = rows + n * A, *size = rows + (n + 2) * A;
    side[n] = fmaxf(fminf(centre[a] + size[a] / 2, centre[b] + size[b] / 2) -
                    fmaxf(centre[a] - size[a] / 2, centre[b] - size[b] / 2), 0);
  }
  const float areas = rows[2 * A + a] * rows[3 * A + a] + rows[2 * A + b] * rows[3 * A + b];
  return side[0] * side[1] / (areas - side[0] * side[1]);
}
static int suppress(float least) {
  int count = 0, kept = 0;
  for (int a = 0; a < A; a++) {
    best[a] = 0;
    for (int c = 0; c < C; c++)
      if (rows[(4 + c) * A + a] > best[a]) best[a] = rows[(4 + c) * A + a], kind[a] = c;
    if (best[a] > least) left[count++] = a;
  }
  for (int staying; count; count = staying, kept++) {
    int top = left[staying = 0];
    for (int i = 0; i < count; i++) if (best[left[i]] > best[top]) top = left[i];
    for (int i = 0; i < count; i++)
      if (left[i] != top && (kind[left[i]] != kind[top] || overlap(left[i], top) <= 0.7f))
        left[staying++] = left[i];
  }
  return kept;
}"""
COUNTING_CANDIDATES = """net_set_thresholds(net, %gf, 0.7f);
  fprintf(fopen("candidates", "w"), "%%d", find_candidates(net))"""
CONVERTING = """const struct net_frame frame = {pixels, 1920, 1080, 1920, NET_NV12, NULL};
  struct net_placement at = {0, 0, 0, 0, WIDTH, HEIGHT};
  %s
  resize(&frame, &at, net->chip.links[0].memory->virt_addr, net->chip.links[0].row)"""


def counted(
    emulator: Emulator, board: str, statements: str, functions: str = "", setup: str = ""
) -> int:
    text = OPENING % (board, functions, board, setup, statements)
    (main := emulator.folder / "main.c").write_text(text)
    return instructions(emulator.linked([main], "net"), emulator.folder)


def fill(emulator: Emulator, board: str, pixels: np.ndarray) -> None:
    """The build's own float model gives what the NPU would."""
    model = onnx.load(emulator.folder / board / "convert_files/model.onnx")
    known = through([model], {model.graph.input[0].name: pixels / np.float32(255)})
    content = b"".join(known[value.name].tobytes() for value in model.graph.output)
    (emulator.folder / "outputs").write_bytes(content)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("pictures", type=Path)
    parser.add_argument("--sdk", default=os.environ.get("RKNN_SDK"))
    parser.add_argument("--against", type=shlex.split)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        emulator = Emulator(Sdk.at(args.sdk), Path(scratch))
        onnx.save(model := onnx.load(args.model), path := emulator.folder / "net.onnx")
        given, (_, values, anchors) = (
            Tensor.of_type(model.graph.input[0].type),
            Tensor.of_type(model.graph.output[0].type).shape,
        )
        picture = read_picture(min(args.pictures.iterdir()), given, Options(letterbox=True))
        options = {"data": args.pictures, "std": 255, "letterbox": True, "accuracy": ANY_ACCURACY}
        legalize(path, PLATFORM, deploy=emulator.folder / "ours", nms=True, **options)
        other = args.against or [sys.executable, "-m", "rknn_legalize"]
        flags = f"-p {PLATFORM} --std 255 --letterbox --accuracy {ANY_ACCURACY} -q --deploy".split()
        subprocess.run(
            [*other, path, "--data", args.pictures, *flags, emulator.folder / "other"], check=True
        )
        plain = PLAIN_SUPPRESSION % (anchors, values - 4)
        for least in LEAST_SCORES:
            fill(emulator, "other", picture)
            running = f"net_run(net, pixels, rows); if (suppress({least}f) < 0) return 2"
            before = counted(emulator, "other", running, plain)
            fill(emulator, "ours", picture)
            running = "if (net_run_in_place(net, rows) < 0) return 2"
            after = counted(emulator, "ours", running, setup=COUNTING_CANDIDATES % least)
            print(
                f"after the NPU, with {(emulator.folder / 'candidates').read_text()} candidates: "
                f"{after:,} instructions, {after / before:.3f} of {before:,}"
            )
        for label, placing in (("letterboxed", "net_place(1920, 1080, &at);"), ("stretched", "")):
            count = counted(emulator, "ours", CONVERTING % placing)
            print(
                f"1080p NV12, {label}: {count / (given.size / 3):.0f} for each pixel of the input"
            )


if __name__ == "__main__":
    main()

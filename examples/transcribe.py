"""From a WAV file to printed words, with Whisper-tiny's decoder deployed as it is exported.

    pip install transformers torch
    python examples/transcribe.py speech.wav [MORE.wav ...] [--platform rk3588]

It writes whisper_decoder.onnx and whisper_board/. The words come from the vendor's simulator, which
stands in for the board. The encoder runs in torch here; it deploys like any other model.
"""

import argparse
from collections.abc import Callable

import numpy as np
import soundfile
import torch
import transformers

from rknn_legalize import legalize

NAME, FILE, MAX_LENGTH = "openai/whisper-tiny", "whisper_decoder.onnx", 64
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
Arrays = dict[str, np.ndarray]

processor = transformers.WhisperProcessor.from_pretrained(NAME)
whisper = transformers.WhisperForConditionalGeneration.from_pretrained(
    NAME, attn_implementation="eager"
).eval()
LAYERS, HEADS = whisper.config.decoder_layers, whisper.config.decoder_attention_heads
DEPTH = whisper.config.d_model // HEADS


def names(prefix: str) -> list[str]:
    return [f"{prefix}.{layer}.{kind}" for layer in range(LAYERS) for kind in ("key", "value")]


def as_cache(tensors: tuple[torch.Tensor, ...]) -> transformers.DynamicCache:
    cache = transformers.DynamicCache()
    for layer in range(LAYERS):
        cache.update(tensors[2 * layer], tensors[2 * layer + 1], layer)
    return cache


class Step(torch.nn.Module):
    """One token in and logits out, with a cache that grows."""

    def __init__(self) -> None:
        super().__init__()
        self.whisper = whisper

    def forward(self, token: torch.Tensor, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        past, heard = as_cache(tensors[: 2 * LAYERS]), as_cache(tensors[2 * LAYERS :])
        unread = torch.zeros(1, tensors[-1].shape[2], HEADS * DEPTH)
        both = transformers.EncoderDecoderCache(past, heard)
        states = whisper.model.decoder(token, encoder_hidden_states=unread, past_key_values=both)
        grown = [tensor for layer in past.layers for tensor in (layer.keys, layer.values)]
        return whisper.proj_out(states[0]), *grown


def heard_in(path: str) -> Arrays:
    """The encoder's keys and values, which hold for the whole clip."""
    sound, rate = soundfile.read(path, dtype="float32", always_2d=True)
    features = processor(sound.mean(axis=1), sampling_rate=rate, return_tensors="pt").input_features
    states = whisper.model.encoder(features)[0]
    attentions = (layer.encoder_attn for layer in whisper.model.decoder.layers)
    projected = (each(states) for own in attentions for each in (own.k_proj, own.v_proj))
    by_head = (each.view(1, -1, HEADS, DEPTH).transpose(1, 2).numpy() for each in projected)
    return dict(zip(names("heard"), by_head, strict=True))


def in_torch(feeds: Arrays) -> Arrays:
    inputs = (torch.tensor(feeds[name]) for name in ("token", *names("past"), *names("heard")))
    outputs = (each.numpy() for each in Step()(*inputs))
    return dict(zip(["logits", *names("present")], outputs, strict=True))


def tokens_of(run: Callable[[Arrays], Arrays], heard: Arrays) -> list[int]:
    """The likeliest at each step."""
    tokens = processor.tokenizer.convert_tokens_to_ids(PROMPT)
    past = dict.fromkeys(names("past"), np.zeros((1, HEADS, 0, DEPTH), "f"))
    for position in range(MAX_LENGTH):
        outputs = run({"token": np.array([[tokens[position]]])} | past | heard)
        past = dict(zip(names("past"), map(outputs.get, names("present")), strict=True))
        if position + 1 == len(tokens):
            if (likeliest := int(outputs["logits"].argmax())) == processor.tokenizer.eos_token_id:
                break
            tokens.append(likeliest)
    return tokens


def export(heard: Arrays) -> None:
    past = [torch.zeros(1, HEADS, 3, DEPTH) for _ in names("past")]
    torch.onnx.export(
        Step(),
        (torch.tensor([[0]]), *past, *map(torch.tensor, heard.values())),
        FILE,
        input_names=["token", *names("past"), *names("heard")],
        output_names=["logits", *names("present")],
        dynamic_axes={name: {2: "past"} for name in names("past")},
        dynamo=False,
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sounds", nargs="+", help="English speech at 16 kHz")
    parser.add_argument("--platform", default="rk3588")
    args = parser.parse_args()
    sounds = [heard_in(path) for path in args.sounds]
    export(sounds[0])
    clips = [each | {"token": np.reshape(tokens_of(in_torch, each), (-1, 1, 1))} for each in sounds]
    result = legalize(
        FILE, args.platform, max_length=MAX_LENGTH, data=clips, deploy="whisper_board"
    )
    if not result.report.fits:
        raise SystemExit(result.report.errors[0].message)
    with result.simulator() as run:
        for heard in sounds:
            print(processor.tokenizer.decode(tokens_of(run, heard), skip_special_tokens=True))


if __name__ == "__main__":
    main()

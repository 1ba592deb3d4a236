"""A LoRA on a UNet and its text encoder, with Automagic and an EMA, exported for ComfyUI.

python examples/diffusers_lora.py [FOLDER] [--model NAME] [--steps N]

`--model` is a Stable Diffusion 1 or 2 pipeline. Without it, a tiny random one stands in.
"""

import argparse
import string
import tempfile
from typing import Any

import diffusers
import torch
import transformers
from diffusers.training_utils import EMAModel
from peft import LoraConfig

import resilient_optim as ro

COLOURS = {"red": (1.0, -1.0, -1.0), "green": (-1.0, 1.0, -1.0), "blue": (-1.0, -1.0, 1.0)}


def tiny_pipeline() -> Any:
    letters = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    vocabulary = {word: i for i, word in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    text = transformers.CLIPTextConfig(
        vocab_size=len(vocabulary),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=4,
        bos_token_id=0,
        eos_token_id=1,
    )
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(16, 16),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=32,
        attention_head_dim=2,
        sample_size=8,
    )
    return diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4),
        text_encoder=transformers.CLIPTextModel(text),
        tokenizer=transformers.CLIPTokenizer(vocabulary, [], model_max_length=8),
        unet=unet,
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def load(name: str) -> Any:
    pipe = diffusers.StableDiffusionPipeline.from_pretrained(name)
    return (
        pipe.to(torch.accelerator.current_accelerator())
        if torch.accelerator.is_available()
        else pipe
    )


def predict(pipe: Any, caption: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The UNet's prediction for a noisy picture of one colour, and its target."""
    size = pipe.unet.config.sample_size * pipe.vae_scale_factor
    picture = torch.tensor(COLOURS[caption], device=pipe.device).view(1, 3, 1, 1)
    with torch.no_grad():
        latents = pipe.vae.encode(picture.expand(1, 3, size, size)).latent_dist.mode()
    latents = latents * pipe.vae.config.scaling_factor
    schedule = diffusers.DDPMScheduler.from_config(pipe.scheduler.config)
    noise = torch.randn_like(latents)
    time = torch.randint(len(schedule), (1,), device=pipe.device)
    tokens = pipe.tokenizer(caption, padding="max_length", return_tensors="pt").input_ids
    text = pipe.text_encoder(tokens.to(pipe.device))[0]
    prediction = pipe.unet(schedule.add_noise(latents, noise, time), time, text).sample
    velocity = pipe.scheduler.config.prediction_type == "v_prediction"
    return prediction, schedule.get_velocity(latents, noise, time) if velocity else noise


def train(run: str, name: str, steps: int) -> Any:
    """Train from the last checkpoint, if there is one. Returns the pipeline with the average."""
    pipe = load(name)
    attention = ["to_q", "to_k", "to_v", "to_out.0"]
    pipe.unet.add_adapter(LoraConfig(r=4, lora_alpha=8, target_modules=attention))
    pipe.text_encoder.add_adapter(LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    model = torch.nn.ModuleDict({"unet": pipe.unet, "text_encoder": pipe.text_encoder})
    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer = ro.Automagic(model, lr=1e-4, lr_bump=1e-5)
    ema = EMAModel(trained, decay=0.99)

    with ro.CheckpointManager(run, optimizer, model, extras={"ema": ema}, keep_last=2) as manager:
        for step in range(manager.resume().step + 1, steps + 1):
            loss = torch.nn.functional.mse_loss(*predict(pipe, list(COLOURS)[step % 3]))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            ema.step(trained)
            if step % 10 == 0 or step == steps:
                manager.save(step, metrics={"loss": loss.item()})
                print(f"step {step}: loss {loss.item():.3f}")
    ema.copy_to(trained)
    return pipe


def probe(pipe: Any) -> torch.Tensor:
    torch.manual_seed(0)
    with torch.no_grad():
        return predict(pipe, "red")[0]


def main(folder: str, name: str | None, steps: int) -> None:
    if name is None:
        torch.manual_seed(0)
        tiny_pipeline().save_pretrained(name := f"{folder}/base")
    train(f"{folder}/run", name, steps // 2)
    expected = probe(train(f"{folder}/run", name, steps))
    print(
        f"The average changes the prediction by {(probe(load(name)) - expected).abs().max():.1e}."
    )

    for format in ("diffusers", "kohya"):
        done = ro.export(f"{folder}/run", f"{folder}/{format}", format=format, from_extra="ema")
        pipe = load(name)
        pipe.load_lora_weights(done["destination"], weight_name=done["files"][0])
        print(f"{format}/{done['files'][0]} differs by {(probe(pipe) - expected).abs().max():.1e}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--model")
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(options.folder or scratch, options.model, options.steps)

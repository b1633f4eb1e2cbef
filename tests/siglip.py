"""A tiny SigLIP checkpoint with both towers and a tokenizer, as transformers saves one."""

import json

import tokenizers
import torch
import transformers

HUB_NAME = "google/siglip2-base-patch16-224"
TOWER = {
    "hidden_size": 64,
    "intermediate_size": 90,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
}


def save_siglip(folder, seed=0):
    torch.manual_seed(seed)
    letters = ["<pad>", "<eos>", "<unk>", *"abcdefghijklmnopqrstuvwxyz0123456789 ."]
    config = transformers.SiglipConfig(
        text_config=TOWER | {"vocab_size": len(letters), "max_position_embeddings": 32},
        vision_config=TOWER | {"image_size": 32, "patch_size": 8},
    )
    peer = transformers.SiglipModel(config).eval()
    for parameter in peer.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    peer.save_pretrained(folder)
    vocabulary = {letter: number for number, letter in enumerate(letters)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="$A <eos>", special_tokens=[("<eos>", 1)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": "<pad>"}))
    return peer

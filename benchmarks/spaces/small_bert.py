"""Two small BERT layers over 4 sequences of 128 tokens."""

import torch
from transformers import BertConfig, BertModel


def get_model() -> torch.nn.Module:
    config = BertConfig(hidden_size=256, intermediate_size=1024, num_hidden_layers=2, num_attention_heads=4)
    return BertModel(config).eval()


def get_inputs() -> dict[str, torch.Tensor]:
    return {"input_ids": torch.randint(0, 30522, (4, 128))}

"""BERT-base encoder, one request of 128 tokens, bf16: bound by kernel launches."""

import torch
from transformers import BertConfig, BertModel


def get_model() -> torch.nn.Module:
    return BertModel(BertConfig()).to(torch.bfloat16).eval()


def get_inputs() -> dict[str, torch.Tensor]:
    return {"input_ids": torch.randint(0, 30522, (1, 128))}

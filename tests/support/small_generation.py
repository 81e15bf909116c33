"""A workload: a tiny Llama that generates."""

import export_models
import torch


def get_model():
    return export_models.llama().bfloat16()


def get_inputs():
    return [torch.randint(3, 64, (1, 6))]


def run(model, prompt):
    return model.generate(prompt, max_new_tokens=4, min_new_tokens=4, do_sample=False)

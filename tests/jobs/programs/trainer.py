"""Hugging Face's Trainer on a tiny GPT-2. With `hang`, one sample deadlocks a DataLoader worker."""

import sys
import threading

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed


class Texts:
    def __init__(self):
        self.tokens, self.lock = torch.randint(64, (128, 16)), threading.Lock()

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        with self.lock:
            if index == 77 and "hang" in sys.argv:
                with self.lock:  # culprit
                    pass
            return {"input_ids": self.tokens[index], "labels": self.tokens[index]}


set_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0))
arguments = TrainingArguments("checkpoints", per_device_train_batch_size=4, num_train_epochs=2, dataloader_num_workers=2, save_steps=20, report_to=[], use_cpu=True, disable_tqdm=True)
result = Trainer(model, arguments, train_dataset=Texts()).train()
print("result:", result.global_step, result.training_loss, sum(p.sum().item() for p in model.parameters()))

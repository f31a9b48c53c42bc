"""A tiny GPT-2 on two ranks, for `accelerate launch`. With `hang`, rank 1 waits on an empty queue."""

import queue
import sys

import torch
from accelerate import Accelerator
from transformers import GPT2Config, GPT2LMHeadModel, set_seed

accelerator = Accelerator(cpu=True)
assert accelerator.num_processes == 2
set_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0))
loader = torch.utils.data.DataLoader(torch.randint(64, (256, 16)), batch_size=4, num_workers=1)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
metrics = queue.Queue()
for step, tokens in enumerate(loader):
    loss = model(tokens, labels=tokens).loss
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    if step == 10 and accelerator.process_index == 1 and "hang" in sys.argv:
        metrics.get()  # culprit
accelerator.print("result:", step, loss.item(), sum(p.sum().item() for p in model.parameters()))
accelerator.end_training()

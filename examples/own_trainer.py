"""Unlearn with a custom Lightning Trainer: python examples/own_trainer.py MODEL FORGET RETAIN OUTPUT_DIR"""

import sys
from pathlib import Path

import lightning

from unlearn import ForgetRetainDataModule
from unlearn.methods.npo import NPO

pretrained, forget, retain, output_directory = sys.argv[1:]
method = NPO(pretrained=pretrained, retain_loss="gd", learning_rate=5e-5)
data = ForgetRetainDataModule(forget=forget, retain=retain, batch_size=8)
# A checkpoint from the middle of a run would still encode the data.
trainer = lightning.Trainer(max_epochs=4, devices=1, gradient_clip_val=1.0, logger=False, enable_checkpointing=False)
trainer.fit(method, datamodule=data)
method.unlearned().save(Path(output_directory))

"""Merging a peft adapter into the model that it was trained on.

files.py          finding an adapter, its base model and its task
lora_settings.py  the settings of LoRA that are understood here, and the modules that they select
lora.py           merging a LoRA's files as the weights stream, without peft
updates.py        the change that LoRA makes to one module
through_peft.py   a `PeftModel`, and the adapters that only peft understands
applying.py       which of those ways an adapter on disk takes
"""

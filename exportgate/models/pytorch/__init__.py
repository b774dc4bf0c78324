"""The source in eager PyTorch: as the reference, as its twins, and as what its facts are read from.

    loading.py            loads a checkpoint for a task; backbones.py does without timm
    reference.py          the reference, as a Model
    eager.py              a PyTorch model as one stateful graph, so that it is fed as an export is
    rows_alone.py         the same for a model with recurrent state, which padding would spoil
    runtime.py            the runtimes of artifacts that are only weights and a config
    quantised_runtime.py  the same for quantised safetensors, which it unpacks
    on_gpu.py             moves the reference to the GPU
    twin.py               applies an artifact's rounding to the reference

Further ways to ask the reference:

    shared_passes.py      answers many probes from a few passes
    joint_passes.py       takes many inputs through a streamed model together
    drafts.py             its greedy reply from one pass, with the artifact's as a draft
    forced_logits.py      its logits along the reply of a server
    mistakes.py           makes it get a setting wrong, as a server might
    forced_replies.py     scores the reply of a serving library
    rerouting.py          breaks its routers' near-ties as an artifact did; routers.py watches and changes each choice

Reading a checkpoint's facts:

    study.py              the whole, from the parts below
    encoder_study.py, decoder_study.py, vision_study.py
    config_lengths.py     the lengths at which a config says that behaviour changes, or ends
    parameter_counts.py   how many parameters an export needs
    sample_replies.py     what the decoder after an encoder is made to say for each sample
"""

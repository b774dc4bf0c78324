"""A `torch.nn.Module` of the user's own, and its exports, as Models. docs/modules.md has the user's side.

vetting.py    refuses a module that cannot be a reference, such as one in training mode, and digests the others
study.py      reads its facts by running it on its samples; free_axes.py and output_scales.py are parts of that
source.py     the SourceModel, which joins the next three
wiring.py     which port of a graph stands for which input and output of the module
model.py      feeds probes to a graph or to the module
eager.py      the module behind the interface of a graph
code_paths.py which way a call goes through the module's Python, by which a baked-in branch is found
"""

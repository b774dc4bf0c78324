"""Quantises with calibration, and searches for the smallest mix of formats that meets a budget.

`recipes.py` is the way in, and `target_options.py` has its options. The work goes in this order:

1. Inputs. `calibration_inputs.py` reads the user's, or those of `builtin.py`, and holds some back.
2. Sensitivity. `sensitivity.py` measures what an error in each matrix costs, and `costs.py` predicts a format's loss
   from that. `differentiable.py` runs the model for it, and `matrix_uses.py` sees each use of a matrix.
3. Rounding. `calibrating.py` rounds each matrix in several formats with `gptq.py`. `hessians.py` gathers what GPTQ
   needs, a layer at a time by way of `lockstep.py`. `stored_calibration.py` keeps the results.
4. Choosing. `format_choice.py` knows what each format costs, and `mixes.py` orders the mixes from the smallest to
   fp32. `mix_search.py` goes along those: `searching.py` picks the ones to try, and `trials.py` runs and scores them.
5. Writing. `writers.py` stores the chosen mix in ONNX or OpenVINO graphs.

`blame.py` uses steps 1 and 2 to name the matrices in which a fixed recipe loses most.

Words:
- A *format* is how one matrix is stored: its bits, and how many weights of a row (a *group*) share one scale.
- A *unit* is the matrices that must have one format, and a *mix* gives each unit a format.
- A *cost* is a predicted loss: the KL divergence of logits, or one minus the cosine of an embedding.
- A matrix's `rows` are its values as [outputs, inputs], and a *vector* is one token's or patch's input to it.
- A matrix is used in a *product* (a linear layer), as a *table* (an embedding) or as a *kernel* (a convolution). A
  *stack* holds one matrix for each of a layer's experts.
- Inputs that *judge* are those that the suites check the artifact on. They never calibrate.
"""

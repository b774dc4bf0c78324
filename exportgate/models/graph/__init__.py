"""Feeds probes to a set of graphs, whoever made them. The PyTorch reference goes through the same code.

Words that these files use:

    role        a graph's key among an export's graphs: "model", "encoder", "vision", "embed", or another of those
                that decoder_wiring.py lists. `pipelines/pipeline.py` gives each role its file names
    our names   optimum's names for ports, to which every graph's own names are mapped
    real        not padding
    step, call  a step is the columns of a plan that are fed together. It takes several calls if a length is fixed
    filler      tokens that only bring a call up to a graph's fixed length
    tap         an inner value that a graph was loaded to return beside its outputs

Before anything is loaded, the graphs' signatures give their *wiring*: which graph serves each stage, and which port
takes which value.

    ports.py             a graph's inputs and outputs under our names
    required_ports.py    the error for a signature that cannot be fed, with a guess at the `names` that it needs
    state.py             what a decoder carries from step to step, and how each output becomes the next input
    wiring.py            the wiring of a whole export, made of the next three
    encoder_wiring.py, decoder_wiring.py, vision_wiring.py
    extra_graphs.py      the graphs that a folder holds only for serving libraries

Once they are loaded, `GraphModel` hands each probe to the stages that the model has.

    model.py             GraphModel
    loaded_graphs.py     the sessions, and what every stage does with them
    encoder_stage.py     runs an encoder; encoding.py pads its inputs and records its outputs
    synthetic_states.py  stands in for an encoder's output, so that a decoder can run alone
    vision_stages.py     runs a vision encoder, and puts its features among a decoder's embeddings
    decoder_stage.py     feeds a plan of tokens to a decoder, or generates; stepper.py makes each step
    timed_request.py     the request that is timed
    recording.py         cuts outputs down to the Answer that is kept
"""

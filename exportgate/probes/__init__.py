"""The inputs that each claim feeds to a model.

`groups.make_probes` is the way in. It asks `makers.py` for the maker that suits the model's pipeline:

    ProbeMaker                      probe_maker.py             the interface, and the groups that every model has
      EncodingProbeMaker            encoder_probes.py          what an encoder adds; `encoder_inputs.py` has its inputs
        EncoderProbeMaker           encoder_probes.py          an encoder alone
      GeneratingProbeMaker          generating_probes.py       what a decoder adds: generation and the cache
        DecoderProbeMaker           decoder_probes.py          a causal language model
          VisionLanguageProbeMaker  vision_language_probes.py  the same, with images in its prompts
      EncoderDecoderProbeMaker      encoder_decoder_probes.py  an encoder and a decoder, with what both add
      ModuleProbeMaker              module_probes.py           a module of the user's own

A *group* is the probes that a claim asks for by one name, such as "padded". To add one, write its method in
`ProbeMaker` and list it in `ProbeMaker.groups`. `groups.py` then fits its probes to the artifact's limits.

Two words have a narrow sense here. *Reach* is the length of the longest probes. In an encoder-decoder's probes, the
*source* and the *target* are the sequences that the encoder and the decoder read, as in translation.

- `thresholds.py` adds probes around the sizes that an artifact's graphs treat specially.
- `shapes.py` draws batch sizes, lengths, paddings and steps from a seed.
- `queries.py` makes what a serving library is sent.
- `script.py` is what a running server is sent. `script_writer.py` makes it, and `vocabulary.py` spells its replies.
- `judging_reader.py` and `further_inputs.py` make the inputs on which an artifact is scored.
"""

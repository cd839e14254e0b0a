"""Probes: `(subject, settings) -> result`. Each kind is a module with a function of the same name.

    from pgmech.probes.hessian import hessian
    from pgmech.probes.subject import Subject

    hessian(Subject.of(spec, state, "heldout")).lambda_max

`kinds` lists them and their settings without importing torch.
"""

"""Turns a user's own module into a checkpoint: a stored copy of its weights, with digests of all that decides it."""

from pathlib import Path

from exportgate.core.digests import value_digest
from exportgate.inputs.files import digest_inputs
from exportgate.sources.checkpoint import PART_DIGEST_LENGTH, Checkpoint, ModuleIdentity, UserModule
from exportgate.store.objects import Store
from exportgate.workers.worker import WorkerLauncher


def resolve_module(user: UserModule, samples: Path, store: Store, launcher: WorkerLauncher) -> Checkpoint:
    """Return a module's checkpoint. Its function is called in every run, since nothing else shows what that reads."""
    identity = launcher.run(f"calling {user.function}", _vet, user, samples)

    def build(folder: Path) -> None:
        launcher.run("saving the module's weights", _write_weights, user, folder)

    weights = store.obtain({"module weights": identity.weights}, build, launcher.tell)
    # The samples and the free axes decide what is traced.
    digest = value_digest([identity.weights, identity.definition, identity.call, digest_inputs(samples), user.dynamic])
    parts = {"weights": identity.weights, "config": identity.definition}
    return Checkpoint(
        folder=weights.path,
        digest=digest,
        parts=tuple((part, of_part[:PART_DIGEST_LENGTH]) for part, of_part in parts.items()),
        notes=identity.notes,
        module=user,
    )


# These run in workers. They import inside, so that pytest's own process never imports PyTorch.


def _vet(user: UserModule, samples: Path) -> ModuleIdentity:
    from exportgate.models.module.vetting import vet

    return vet(user, samples)


def _write_weights(user: UserModule, folder: Path) -> None:
    from exportgate.models.module.vetting import write_weights

    write_weights(user, folder)

"""ARC, adversarial robustness: attacks, adversarial training, certificates, and a guarded layer."""

from sneppx_jax.arc.attacks import class_margins, fgsm, margin_loss, pgd
from sneppx_jax.arc.carlini_wagner import cw
from sneppx_jax.arc.evaluation import Evaluation, evaluate
from sneppx_jax.arc.guard import Guard
from sneppx_jax.arc.layer import ARC, ARCConfig, ARCOptions, Metrics
from sneppx_jax.arc.smoothing import ABSTAIN, Certificate, certify
from sneppx_jax.arc.training import adversarial_loss

__all__ = [
    "ABSTAIN",
    "ARC",
    "ARCConfig",
    "ARCOptions",
    "Certificate",
    "Evaluation",
    "Guard",
    "Metrics",
    "adversarial_loss",
    "certify",
    "class_margins",
    "cw",
    "evaluate",
    "fgsm",
    "margin_loss",
    "pgd",
]

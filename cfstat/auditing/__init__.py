"""The audit."""

from cfstat.auditing.config import AuditConfig
from cfstat.auditing.pipeline import audit
from cfstat.auditing.result import Audit

__all__ = ["Audit", "AuditConfig", "audit"]

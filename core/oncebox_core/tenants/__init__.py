"""Tenants: their queues, how each stands, pausing and offboarding. Scopes are in oncebox.shared.tenants."""

from oncebox_core.tenants.operations import Offboarded, last_switch, offboard, pause, resume
from oncebox_core.tenants.queries import (
    TenantQueue,
    TenantStatus,
    due_tenants,
    has_due,
    is_paused,
    lock_due_of_tenants,
    queues,
    standings,
    succeeding,
    tenant_exists,
    tenant_names,
)

"""The ways to carry out an effect."""

from oncebox_core.catalog import Mcp, StoredKind
from oncebox_dispatcher.outbound import Resources
from oncebox_dispatcher.outbound.user_code import UserFunction
from oncebox_dispatcher.senders.base import NoSender, Sender
from oncebox_dispatcher.senders.http import HttpSender
from oncebox_dispatcher.senders.mcp import McpSender
from oncebox_dispatcher.senders.python import OFFERED, FunctionSender, PythonSender
from oncebox_dispatcher.senders.smtp import SmtpSender
from oncebox_dispatcher.senders.sql import SqlSender


def make_sender(name: str, kind: StoredKind, resources: Resources) -> Sender:
    if kind.http:
        return HttpSender(kind, kind.http, resources)
    if kind.smtp:
        return SmtpSender(kind.smtp, resources)
    if kind.sql:
        return SqlSender(kind.sql, resources.database(name, kind.slots))
    if kind.mcp:
        return McpSender(kind.mcp, kind.mcp_servers[kind.mcp.server], resources)
    if kind.tool and kind.server:
        return McpSender(Mcp(server=kind.tool.server, tool=kind.tool.name), kind.server, resources)
    if kind.function:
        return FunctionSender(kind, resources.threads(name, kind.function))
    if kind.python is None:
        return NoSender()
    threads = resources.threads(name, kind.python)
    offered = OFFERED if kind.per_tenant else ()
    return PythonSender(UserFunction(kind.python, ("payload", "provider_key"), threads, offered))

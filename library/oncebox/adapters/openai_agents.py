import agents

from oncebox.adapters import CallableTool


def adapt(tool: CallableTool) -> agents.Tool:
    async def call(_context: object, arguments: str) -> str:
        return str(await tool.acall(arguments))

    # Strict mode would rewrite the schema so that every optional field is required.
    return agents.FunctionTool(
        name=tool.name,
        description=tool.description,
        params_json_schema=tool.parameters,
        on_invoke_tool=call,
        strict_json_schema=False,
    )

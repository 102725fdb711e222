plain:
  - PATH
  - HOME
# The server fills in its own defaults.
fill_defaults: false
mcp_servers:
  tracker:
    command: COMMAND
    env:
      PATH: ${PATH}
      HOME: ${HOME}
    # A tool's error does not say whether it wrote first, so each one leaves its effect in doubt, for a lookup
    # or a person. If this server's errors are all plain refusals, write `refused`. The model may then correct
    # its call, but a tool that fails after writing would write twice. A kind's `mcp.replies` can tell the two
    # apart.
    errors: unknown
    # The server marks these as read-only. They pass through with no gate, so check that it is right.
    reads:
      - search
      - picture
      - surroundings
kinds:
  wipe:
    mcp:
      server: tracker
      tool: wipe
    schema:
      type: object
      additionalProperties: false
    repeat: at_most_once
    several: 10
    may_correct: true
  issues_create:
    description: Open an issue.
    mcp:
      server: tracker
      tool: issues.create
    schema:
      type: object
      properties:
        title:
          type: string
        how:
          type: string
        owner:
          type: string
      required:
        - title
      additionalProperties: false
    repeat: at_most_once
    several: 10
    may_correct: true

"""How a dispatcher learns of due work: polls, nudges and tickets."""

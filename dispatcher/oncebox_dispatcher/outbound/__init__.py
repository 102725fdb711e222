"""What senders and sources share to reach the outside: connections, logins and threads."""

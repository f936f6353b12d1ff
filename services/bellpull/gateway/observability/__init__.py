"""What a gateway knows for operators: metrics, services, and where requests lost their time."""

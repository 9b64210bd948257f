"""From recorded steps to the first difference. Nothing here touches a file."""

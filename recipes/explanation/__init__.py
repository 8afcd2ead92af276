"""Attribution of summary words to generation and to source positions, and its HTML page."""

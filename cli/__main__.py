"""`python -m cudnn_convert_cli`"""

from .main import main

main()

defaults:
  - term/router_bias@router_bias

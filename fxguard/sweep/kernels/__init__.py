"""Call autograd Functions and other libraries' operators alone, since no symbolic run can look inside them."""

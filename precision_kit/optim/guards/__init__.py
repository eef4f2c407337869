"""What notices code that uses gradients or steps an optimizer behind the back of ours."""

! Ends the program, with the name of the fact that does not hold.
subroutine check(holds, fact)
  implicit none
  logical, intent(in) :: holds
  character(*), intent(in) :: fact
  if (holds) return
  print '(2a)', 'failed: ', fact
  error stop 1
end subroutine

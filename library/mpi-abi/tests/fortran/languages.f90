! With languages.c: attributes and statuses across languages, and profilers in both.
subroutine MPI_Barrier(comm, ierror)
  implicit none
  external :: PMPI_Barrier
  integer :: comm, ierror, barriers
  common /profile/ barriers
  barriers = barriers + 1
  call PMPI_Barrier(comm, ierror)
end subroutine

program languages
  use mpi
  implicit none
  interface
    subroutine exchange(comm, key, ignored, ierror) bind(C)
      use, intrinsic :: iso_c_binding, only: c_int
      integer(c_int) :: comm, key, ignored(*), ierror
    end subroutine
  end interface
  integer :: key, ierror, barriers
  integer(MPI_ADDRESS_KIND) :: value
  logical :: found
  common /profile/ barriers
  barriers = 0
  call MPI_Init(ierror)
  call MPI_Barrier(MPI_COMM_WORLD, ierror)
  call check(barriers == 1, 'a profiler in Fortran')
  call MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, MPI_COMM_NULL_DELETE_FN, key, 0_MPI_ADDRESS_KIND, ierror)
  call MPI_Comm_set_attr(MPI_COMM_WORLD, key, 42_MPI_ADDRESS_KIND, ierror)
  call exchange(MPI_COMM_WORLD, key, MPI_STATUS_IGNORE, ierror)
  call check(ierror == 0, 'what C sees')
  call MPI_Comm_get_attr(MPI_COMM_WORLD, key, value, found, ierror)
  call check(found .and. value == 17, "C's pointer as an integer")
  call MPI_Finalize(ierror)
end program

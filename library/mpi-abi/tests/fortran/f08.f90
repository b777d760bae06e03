! use mpi_f08: typed handles, optional ierror, large counts, callbacks and array sections.
module operations
  use, intrinsic :: iso_c_binding, only: c_ptr, c_f_pointer
  use mpi_f08
  implicit none
contains
  subroutine add(invec, inoutvec, len, datatype)
    type(c_ptr), value :: invec, inoutvec
    integer :: len
    type(MPI_Datatype) :: datatype
    integer, pointer :: left(:), right(:)
    call c_f_pointer(invec, left, [len])
    call c_f_pointer(inoutvec, right, [len])
    if (datatype == MPI_INTEGER) right = left + right
  end subroutine
end module

program f08
  use operations
  implicit none
  integer :: rank, ranks, next, previous, i
  integer, parameter :: numbers(6, 5) = reshape([(i, i = 1, 30)], [6, 5])

  call MPI_Init()
  call MPI_Comm_rank(MPI_COMM_WORLD, rank)
  call MPI_Comm_size(comm=MPI_COMM_WORLD, size=ranks)
  next = mod(rank + 1, ranks)
  previous = mod(rank + ranks - 1, ranks)
  call handles()
  call messages()
  call components()
  call collectives()
  call accesses()
  call MPI_Finalize()

contains
  subroutine handles()
    type(MPI_Comm) :: comm
    type(MPI_Op) :: op
    type(MPI_Status) :: status
    class(*), allocatable :: anything
    integer :: total, old(MPI_STATUS_SIZE), key, bytes
    integer(MPI_COUNT_KIND) :: count
    integer(MPI_ADDRESS_KIND) :: value
    logical :: found
    call MPI_Comm_create_keyval(MPI_COMM_DUP_FN, MPI_COMM_NULL_DELETE_FN, key, 0_MPI_ADDRESS_KIND)
    call MPI_Comm_set_attr(MPI_COMM_WORLD, key, 9_MPI_ADDRESS_KIND)
    call MPI_Comm_dup(MPI_COMM_WORLD, comm)
    call MPI_Comm_get_attr(comm, key, value, found)
    call check(comm /= MPI_COMM_WORLD .and. found .and. value == 9, 'a duplicate')
    allocate (anything, source=comm)
    found = .false.
    select type (anything)
    class default
      found = storage_size(anything) == 32
    end select
    call check(found, 'a handle as class(*)')

    call MPI_Op_create(add, .true., op)
    total = 1
    call MPI_Allreduce(MPI_IN_PLACE, total, 1_MPI_COUNT_KIND, MPI_INTEGER, op, comm)
    call check(total == ranks, 'an operation, with a large count')
    call MPI_Op_free(op)
    call check(op == MPI_OP_NULL, 'a freed handle')

    call MPI_Sendrecv(rank, 1, MPI_INTEGER, next, 3, total, 1, MPI_INTEGER, previous, 3, comm, status)
    call MPI_Get_count(status, MPI_BYTE, count)
    call MPI_Status_f082f(status, old, bytes)
    call check(status%MPI_SOURCE == previous .and. count == 4 .and. old(MPI_TAG) == 3, 'a status')
    call MPI_Sizeof((1d0, 0d0), bytes, key)
    call check(bytes == 16, 'MPI_Sizeof')
    call MPI_Comm_free(comm)
  end subroutine

  subroutine messages()
    integer, asynchronous :: sent(6, 5), got(6, 5), line(30)
    integer :: expected(6, 5), flat(9), ierror
    type(MPI_Request) :: requests(3)
    type(MPI_Datatype) :: every_other
    ! Receives that interleave, one of them backwards.
    sent = numbers
    got = 0
    call MPI_Irecv(got(1:5:2, 2:4), 9, MPI_INTEGER, previous, 0, MPI_COMM_WORLD, requests(1))
    call MPI_Irecv(got(6:2:-2, 5), 3, MPI_INTEGER, previous, 1, MPI_COMM_WORLD, requests(2))
    call MPI_Isend(sent(2:4, 1:5:2), 9, MPI_INTEGER, next, 0, MPI_COMM_WORLD, requests(3))
    call MPI_Send(sent(1, :), 3, MPI_INTEGER, next, 1, MPI_COMM_WORLD)
    call MPI_Waitall(3, requests, MPI_STATUSES_IGNORE)
    expected = 0
    expected(1:5:2, 2:4) = numbers(2:4, 1:5:2)
    expected(6:2:-2, 5) = numbers(1, 1:3)
    call check(all(got == expected), 'sections in nonblocking calls')

    flat = reshape(numbers(2:4, 1:5:2), [9])
    do i = 1, 9
      line = 0
      call MPI_Sendrecv(sent(2:4, 1:5:2), i, MPI_INTEGER, 0, 0, line, 30, MPI_INTEGER, 0, 0, &
                        MPI_COMM_SELF, MPI_STATUS_IGNORE)
      call check(all(line(:i) == flat(:i)) .and. line(i + 1) == 0, 'the first items of a section')
    end do

    call MPI_Type_vector(3, 2, 3, MPI_INTEGER, every_other)
    call MPI_Type_commit(every_other)
    call MPI_Send_init(sent(2:4, 1:5:2), 1, every_other, 0, 0, MPI_COMM_SELF, requests(1))
    do i = 1, 2
      sent = i * numbers
      call MPI_Start(requests(1))
      call MPI_Recv(line, 6, MPI_INTEGER, 0, 0, MPI_COMM_SELF, MPI_STATUS_IGNORE)
      call MPI_Wait(requests(1), MPI_STATUS_IGNORE)
      call check(all(line(:6) == i * flat([1, 2, 4, 5, 7, 8])), 'a type with gaps in a section')
    end do
    call MPI_Request_free(requests(1))

    call MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN)
    call MPI_Irecv(got(1, :), 6, MPI_INTEGER, 0, 0, MPI_COMM_SELF, requests(1), ierror)
    call check(ierror == MPI_ERR_BUFFER, 'more items than a section has')
    call MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_ARE_FATAL)
  end subroutine

  subroutine components()
    type :: point
      complex(8) :: value
      real(8) :: weight
    end type
    type(point), asynchronous :: points(3, 2)
    type(MPI_Request) :: request
    complex(8) :: values(4)
    ! Skipped with MPICH's module, for whose interfaces gfortran passes a copy.
    if (MPI_ANY_SOURCE /= -1) return
    points = point((0, 0), 7)
    values = [(cmplx(i, -i, 8), i = 1, 4)]
    call MPI_Irecv(points(1:3:2, :)%value, 4, MPI_DOUBLE_COMPLEX, 0, 0, MPI_COMM_SELF, request)
    call MPI_Send(values, 4, MPI_DOUBLE_COMPLEX, 0, 0, MPI_COMM_SELF)
    call MPI_Wait(request, MPI_STATUS_IGNORE)
    call check(all(nint(aimag([points%value])) == [-1, 0, -2, -3, 0, -4]) .and. all(nint(points%weight) == 7), &
               'a component of an array')
  end subroutine

  subroutine collectives()
    integer, asynchronous :: sent(6, 5), got(6, 5), table(2, ranks)
    type(MPI_Request) :: request
    sent = numbers
    got = 0
    call MPI_Iallreduce(sent(1, :), got(2, :), 4, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, request)
    got(2, 5) = -1
    call MPI_Wait(request, MPI_STATUS_IGNORE)
    call check(all(got(2, :4) == ranks * numbers(1, :4)) .and. sum(got(:, 5)) == -1, 'a nonblocking reduction')

    call MPI_Allreduce_init(MPI_IN_PLACE, got(3, :), 5, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, MPI_INFO_NULL, request)
    do i = 1, 2
      got = i
      call MPI_Start(request)
      call MPI_Wait(request, MPI_STATUS_IGNORE)
      call check(all(got(3, :) == i * ranks) .and. all(got(4, :) == i), 'a persistent reduction')
    end do
    call MPI_Request_free(request)

    table = -1
    call MPI_Allgather(rank, 1, MPI_INTEGER, table(2, :), 1, MPI_INTEGER, MPI_COMM_WORLD)
    call check(all(table(2, :) == [(i, i = 0, ranks - 1)]) .and. all(table(1, :) == -1), 'a gather')
  end subroutine

  subroutine accesses()
    integer, asynchronous :: memory(5), sent(6, 5), got(6, 5)
    type(MPI_Win) :: win
    memory = 100
    sent = numbers
    got = 0
    call MPI_Win_create(memory, 20_MPI_ADDRESS_KIND, 4, MPI_INFO_NULL, MPI_COMM_WORLD, win)
    call MPI_Win_fence(0, win)
    call MPI_Accumulate(sent(2, :), 5, MPI_INTEGER, next, 0_MPI_ADDRESS_KIND, 5, MPI_INTEGER, MPI_SUM, win)
    call MPI_Win_fence(0, win)
    call MPI_Get(got(4, :), 5, MPI_INTEGER, previous, 0_MPI_ADDRESS_KIND, 5, MPI_INTEGER, win)
    call MPI_Win_fence(0, win)
    call MPI_F_sync_reg(got)
    call check(all(got(4, :) == 100 + numbers(2, :)) .and. count(got /= 0) == 5, 'sections in accesses')
    call MPI_Win_free(win)
  end subroutine
end program

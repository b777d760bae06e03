! use mpi: strings, logicals, arrays of handles, callbacks, addresses and Fortran's types.
program with_module
  use, intrinsic :: iso_c_binding, only: c_ptr, c_f_pointer
  use mpi
  implicit none
  integer :: rank, ranks, ierror, parent, last_code
  common /handled/ last_code

  call MPI_Init(ierror)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, ierror)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, ierror)
  call MPI_Comm_get_parent(parent, ierror)
  if (parent == MPI_COMM_NULL) then
    call strings()
    call topologies()
    call handle_arrays()
    call callbacks()
    call addresses()
    call reductions()
    call spawn()
  else
    call tell_arguments()
  end if
  call MPI_Finalize(ierror)

contains
  subroutine strings()
    integer :: info, length
    logical :: found
    character(8) :: value
    call MPI_Info_create(info, ierror)
    call MPI_Info_set(info, '  key ', ' a value  ', ierror)
    value = 'xxxxxxxx'
    call MPI_Info_get(info, 'other', 8, value, found, ierror)
    call check(.not. found .and. value == 'xxxxxxxx', 'a missing key leaves the value')
    call MPI_Info_get(info, 'key', 8, value, found, ierror)
    call check(found .and. value == 'a value', 'blanks are stripped, and padded')
    length = 3
    call MPI_Info_get_string(info, 'key', length, value, found, ierror)
    call check(value == 'a v' .and. length == 7, 'a short buffer')
    length = 0
    call MPI_Info_get_string(info, 'key', length, value, found, ierror)
    call check(value == 'a v' .and. length == 7, 'only the length')
    call MPI_Info_free(info, ierror)
  end subroutine

  subroutine topologies()
    integer :: comm, dims(2), coords(2), from, to
    logical :: periods(2), weighted
    call MPI_Cart_create(MPI_COMM_WORLD, 2, [ranks, 1], [.true., .false.], .false., comm, ierror)
    call MPI_Cart_get(comm, 2, dims, periods, coords, ierror)
    call check(all(periods .eqv. [.true., .false.]) .and. coords(1) == rank, 'logical arrays')
    call MPI_Comm_free(comm, ierror)
    call MPI_Dist_graph_create_adjacent(MPI_COMM_WORLD, 1, [rank], MPI_UNWEIGHTED, 1, [rank], &
                                        MPI_UNWEIGHTED, MPI_INFO_NULL, .false., comm, ierror)
    call MPI_Dist_graph_neighbors_count(comm, from, to, weighted, ierror)
    call check(.not. weighted, 'MPI_UNWEIGHTED')
    call MPI_Neighbor_alltoallw(rank, [1], [0_MPI_ADDRESS_KIND], [MPI_INTEGER], from, [1], &
                                [0_MPI_ADDRESS_KIND], [MPI_INTEGER], comm, ierror)
    call check(from == rank, 'a type for each neighbour')
    call MPI_Comm_free(comm, ierror)
  end subroutine

  subroutine handle_arrays()
    integer, parameter :: many = 100
    integer :: requests(many), indices(many), got(many), ones(ranks), places(ranks), types(ranks)
    integer :: statuses(MPI_STATUS_SIZE, many), ended, i, mine(ranks)
    do i = 1, many
      call MPI_Irecv(got(i), 1, MPI_INTEGER, 0, i, MPI_COMM_SELF, requests(i), ierror)
    end do
    call MPI_Send(rank, 1, MPI_INTEGER, 0, 70, MPI_COMM_SELF, ierror)
    call MPI_Waitsome(many, requests, ended, indices, statuses, ierror)
    call check(ended == 1 .and. indices(1) == 70 .and. requests(70) == MPI_REQUEST_NULL, 'indices')
    do i = 1, many
      if (i /= 70) call MPI_Send(i, 1, MPI_INTEGER, 0, i, MPI_COMM_SELF, ierror)
    end do
    call MPI_Waitall(many, requests, statuses, ierror)
    call check(all(requests == MPI_REQUEST_NULL) .and. statuses(MPI_TAG, many) == many, 'statuses')

    ones = 1
    places = [(4 * i, i = 0, ranks - 1)]
    types = MPI_INTEGER
    mine = rank
    call MPI_Alltoallw(MPI_IN_PLACE, ones, places, types, mine, ones, places, types, MPI_COMM_WORLD, ierror)
    call check(all(4 * mine == places), 'a type for each rank')
  end subroutine

  subroutine callbacks()
    external :: add_state, note_error, query, count_free, no_cancel
    integer :: key, copy, handler, request, status(MPI_STATUS_SIZE)
    integer(MPI_ADDRESS_KIND) :: value
    integer(MPI_ADDRESS_KIND), volatile :: state
    logical :: found
    state = 2
    call MPI_Comm_create_keyval(add_state, MPI_COMM_NULL_DELETE_FN, key, state, ierror)
    call MPI_Comm_set_attr(MPI_COMM_WORLD, key, 2_MPI_ADDRESS_KIND**40, ierror)
    call MPI_Comm_dup(MPI_COMM_WORLD, copy, ierror)
    call MPI_Comm_get_attr(copy, key, value, found, ierror)
    call check(found .and. value == 2_MPI_ADDRESS_KIND**40 + 2, 'a copy callback')

    call MPI_Comm_create_errhandler(note_error, handler, ierror)
    call MPI_Comm_set_errhandler(copy, handler, ierror)
    call MPI_Send(key, 1, MPI_INTEGER, ranks, 0, copy, ierror)
    call check(ierror /= MPI_SUCCESS .and. last_code == ierror, 'an error handler')
    call MPI_Comm_free(copy, ierror)

    call MPI_Grequest_start(query, count_free, no_cancel, state, request, ierror)
    call MPI_Grequest_complete(request, ierror)
    call MPI_Wait(request, status, ierror)
    call check(status(MPI_TAG) == 2 .and. state == 3, 'a generalized request')
  end subroutine

  subroutine addresses()
    integer(MPI_ADDRESS_KIND) :: address(1), value
    integer, volatile :: sent
    integer, pointer, contiguous :: memory(:)
    integer :: absolute, got, win, bytes
    logical :: found
    type(c_ptr) :: base
    sent = 41 + rank
    call MPI_Get_address(sent, address(1), ierror)
    call MPI_Type_create_struct(1, [1], address, [MPI_INTEGER], absolute, ierror)
    call MPI_Type_commit(absolute, ierror)
    call MPI_Sendrecv(MPI_BOTTOM, 1, absolute, 0, 0, got, 1, MPI_INTEGER, 0, 0, MPI_COMM_SELF, &
                      MPI_STATUS_IGNORE, ierror)
    call check(got == sent, 'MPI_BOTTOM')
    call check(MPI_Aint_diff(MPI_Aint_add(address(1), 8_MPI_ADDRESS_KIND), address(1)) == 8, 'address arithmetic')
    call MPI_Sizeof(address, bytes, ierror)
    call check(bytes == 8, 'MPI_Sizeof')

    call MPI_Win_allocate(40_MPI_ADDRESS_KIND, 4, MPI_INFO_NULL, MPI_COMM_WORLD, base, win, ierror)
    call c_f_pointer(base, memory, [10])
    call MPI_Get_address(memory(1), address(1), ierror)
    call MPI_Win_get_attr(win, MPI_WIN_BASE, value, found, ierror)
    call check(value == address(1), 'MPI_WIN_BASE')
    call MPI_Win_get_attr(win, MPI_WIN_SIZE, value, found, ierror)
    call check(value == 40, 'MPI_WIN_SIZE')
    call MPI_Win_free(win, ierror)
  end subroutine

  subroutine reductions()
    ! Not every compiler has this kind, and the library needs only its bits.
    integer(8), parameter :: one(2) = [0_8, shiftl(16383_8, 48)], tiny(2) = [0_8, shiftl(16383_8 - 112, 48)]
    integer(8) :: quad(2)
    double precision :: best(2)
    logical :: every
    quad = tiny
    call MPI_Reduce_local(one, quad, 1, MPI_REAL16, MPI_SUM, ierror)
    call check(all(quad == one + [1, 0]), 'MPI_REAL16 keeps its last bit')
    best = [dble(rank), dble(rank + 10)]
    call MPI_Allreduce(MPI_IN_PLACE, best, 1, MPI_2DOUBLE_PRECISION, MPI_MAXLOC, MPI_COMM_WORLD, ierror)
    call check(nint(best(2)) == ranks + 9, 'MPI_MAXLOC')
    call MPI_Allreduce(rank == 0, every, 1, MPI_LOGICAL, MPI_LAND, MPI_COMM_WORLD, ierror)
    call check(every .eqv. ranks == 1, 'MPI_LAND')
  end subroutine

  subroutine spawn()
    character(4096) :: commands(2)
    character(8) :: arguments(2, 3)
    character(20) :: told
    integer :: children, child
    call get_command_argument(0, commands(1))
    commands(2) = commands(1)
    arguments(1, :) = [character(8) :: ' a b', 'c', ' ']
    arguments(2, :) = [character(8) :: 'd', ' ', 'unread']
    call MPI_Comm_spawn_multiple(2, commands, arguments, [1, 1], [MPI_INFO_NULL, MPI_INFO_NULL], 0, &
                                 MPI_COMM_WORLD, children, MPI_ERRCODES_IGNORE, ierror)
    do child = 0, merge(1, -1, rank == 0)
      call MPI_Recv(told, 20, MPI_CHARACTER, child, 0, children, MPI_STATUS_IGNORE, ierror)
      call check(told == merge('/a b/c', '/d    ', child == 0), 'the arguments of each program')
    end do
    call MPI_Comm_disconnect(children, ierror)
  end subroutine

  subroutine tell_arguments()
    character(20) :: argument, told
    integer :: i
    told = ''
    do i = 1, command_argument_count()
      call get_command_argument(i, argument)
      told = trim(told) // '/' // argument
    end do
    call MPI_Send(told, 20, MPI_CHARACTER, 0, 0, parent, ierror)
    call MPI_Comm_disconnect(parent, ierror)
  end subroutine
end program

subroutine add_state(comm, key, state, old, new, keep, ierror)
  use mpi
  integer :: comm, key, ierror
  integer(MPI_ADDRESS_KIND) :: state, old, new
  logical :: keep
  new = old + state
  keep = comm == MPI_COMM_WORLD .and. key /= MPI_KEYVAL_INVALID
  ierror = MPI_SUCCESS
end subroutine

subroutine note_error(comm, code)
  use mpi
  integer :: comm, code, last_code
  common /handled/ last_code
  if (comm /= MPI_COMM_WORLD) last_code = code
end subroutine

subroutine query(state, status, ierror)
  use mpi
  integer(MPI_ADDRESS_KIND) :: state
  integer :: status(MPI_STATUS_SIZE), ierror
  status(MPI_TAG) = int(state)
  ierror = MPI_SUCCESS
end subroutine

subroutine count_free(state, ierror)
  use mpi
  integer(MPI_ADDRESS_KIND) :: state
  integer :: ierror
  state = state + 1
  ierror = MPI_SUCCESS
end subroutine

subroutine no_cancel(state, complete, ierror)
  use mpi
  integer(MPI_ADDRESS_KIND) :: state
  logical :: complete
  integer :: ierror
  ierror = merge(MPI_SUCCESS, MPI_ERR_OTHER, complete .and. state > 0)
end subroutine

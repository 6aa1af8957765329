-- Notes what became of a unique key's message whose delivery ended short of success. See FollowSend in __init__.py.
local holders = require('holders')
local request = require('request')
local sends = require('sends')
local states = require('states')

local input = request.input
local names = input.origin and {id = input.id, origin = input.origin}

-- It may wait for any time, so a newer send must be able to find it. If one has come already, it gives way now.
local function follow_waiter(record)
  local waiter = require('waiters').find(names)
  if not sends.is_newest(record, input.send) then
    if record.newest and record.newest.number > input.send.number then sends.wake(input.key, waiter) end
  elseif waiter and waiter.state ~= 'taken' then
    record.pending = record.pending or {}
    record.pending.waiter, record.pending.ticket = names, waiter.ticket
  end
end

return request.once(function()
  if not states.of(input.key).sends then return {}, true end
  local record, has_ended = sends.edit(input.key), not (input.back_in or names)
  local run = record.run
  -- Its next attempt may have begun already.
  if run and run.id == input.id and not holders.find(input.key, run.token) then
    run.back_by, run.waits_as = request.now + (input.back_in or 0) + request.lease, names
    if has_ended then record.run = nil end
  end
  if input.send and has_ended then
    sends.close(record, input.send.era)
    if sends.is_newest(record, input.send) then record.pending = nil end
  elseif input.send and input.back_in then
    -- When it returns, the store must still know of the newer sends that have run meanwhile.
    record.all_due = math.max(record.all_due or 0, request.now + input.back_in)
  elseif input.send and not input.send.again then
    follow_waiter(record)
  end
  sends.keep(input.key)
  return {}
end)

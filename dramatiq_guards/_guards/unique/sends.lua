-- What a unique key knows of its sends. It is the field `sends` of the key's state, and has a constant size.
--
-- The store numbers each send before its message is enqueued, so a number does not prove that a message exists.
--   era          names this series of numbers, by its first. A record that was lost or swept starts a new series
--   last         the latest number, and `last_due`, when its message is due
--   prompt       the latest number of a send with no delay, and `quiet_from`, when that was
--   burst_from   when the sends began that have had neither a quiet period nor a run
--   open         how many of this series' messages have not ended, as far as is known
--   all_due      when the last of them is due, or due back
--   started      when the last run began
--   run          until it has ended for good: its message's `id`, its `token`, and the `era` of its send.
--                Between attempts it has `back_by`, or `waits_as`: the `id` and `origin` of its waiter
--   pending      see collapsing.lua, as are `newest` and `highest`
local request = require('request')
local states = require('states')

local now = request.now
local sends = {}

-- A message that has not turned up after so long was probably flushed. If it does come, it runs.
local REMEMBERED = 86400000

function sends.edit(key)
  local state = states.edit(key)
  state.sends = state.sends or {open = 0}
  return state.sends
end

-- Every change ends with this, which says how long the record is of use.
function sends.keep(key)
  local state, record = states.of(key), sends.edit(key)
  local ends = record.open > 0 and math.max(record.all_due, now) + REMEMBERED or now + request.lease
  ends = math.max(ends, record.run and record.run.back_by or 0)
  if ends < (record.kept or 0) then states.shorten(key) end
  state.remembered, record.kept = ends, ends
end

-- Counts a message of that series as ended, or so many.
function sends.close(record, series, count)
  if series and series == record.era then record.open = math.max(record.open - (count or 1), 0) end
end

function sends.is_newest(record, send)
  return send and not send.again and record.newest and record.newest.number == send.number
end

local function find(names)
  return names and require('waiters').find(names)
end

-- The waiter that will make the next run, if it is in the store.
function sends.next_waiter(record)
  return find(record.pending and record.pending.waiter)
end

-- The waiter that will repeat the last run. What 0.2.0 noted of it, a bare id, names no waiter now.
function sends.retry_waiter(record)
  return find(record.run and record.run.waits_as)
end

-- For a record that is about to be forgotten. A wait in the store has no longest time.
function sends.keep_for_waiters(key)
  local record = sends.edit(key)
  if sends.next_waiter(record) or sends.retry_waiter(record) then sends.keep(key) end
end

-- A worker then takes it, and it asks to start again.
function sends.wake(key, waiter)
  if waiter and waiter.state ~= 'taken' then require('waiters').wake(waiter, key) end
end

return sends

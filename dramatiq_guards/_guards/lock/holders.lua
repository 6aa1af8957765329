-- The runs that have a lease on a key: a lock's holders, or a circuit's probe.
local request = require('request')
local states = require('states')

local now = request.now
local holders = {}

-- Every start reads and writes the whole state, so the holders after these go to overflow.lua.
local MOST_IN_STATE = 10
-- A worker of 0.2.0 wakes none of these lines when its lease ends. Such a lease has no `actor`.
local RECHECK_OLD_LEASE = 100

-- How many holders there are, and a time at or before which the first lease ends.
function holders.count(state)
  local count, first_end = 0, request.NEVER
  if state.overflow then count, first_end = require('overflow').count(state.overflow) end
  if state.holders then
    for _, holder in pairs(state.holders) do
      local ends = require('leases').end_of(holder)
      local is_old = not holder.actor and require('old_workers').are_running()
      if is_old then ends = math.min(ends, now + RECHECK_OLD_LEASE) end
      if ends > now then count, first_end = count + 1, math.min(first_end, ends) end
    end
  end
  return count, first_end
end

-- Returns the lease, or nothing if it has ended.
function holders.find(key, token)
  local state = states.of(key)
  local lease = state.holders and state.holders[token] or state.overflow and require('overflow').get(key, token)
  return lease and (lease.ends > now or require('leases').end_of(lease) > now) and lease or nil
end

function holders.add(key, run, expire_after, grant)
  local state, count = states.edit(key), 0
  local lease = require('leases').new(run.since or now, run.time_limit, expire_after)
  lease.message, lease.actor = run.message, run.actor
  state.holders = state.holders or {}
  for _ in pairs(state.holders) do count = count + 1 end
  if count < MOST_IN_STATE or state.holders[run.token] then
    state.holders[run.token] = lease
  else
    require('overflow').put(key, state, run.token, lease)
  end
  grant.leased = grant.leased or {}
  grant.leased[#grant.leased + 1] = key
end

-- Returns the lease, or nothing if it had ended.
function holders.renew(key, token)
  local lease = holders.find(key, token)
  if not lease then return nil end
  local state = states.edit(key)
  lease.ends = math.min(now + request.lease, lease.cap or request.NEVER)
  if not (state.holders and state.holders[token]) then require('overflow').put(key, state, token, lease) end
  return lease
end

-- Returns the lease, or nothing if it had ended.
function holders.remove(key, token)
  local lease = holders.find(key, token)
  if not lease then return nil end
  local state = states.edit(key)
  if state.holders and state.holders[token] then
    state.holders[token] = nil
  else
    require('overflow').remove(key, state, token)
  end
  return lease
end

-- Frees a lock at the end of its run. Returns the lease, or nothing if it had ended.
function holders.finish(key, token, has_line)
  local holder = holders.remove(key, token)
  if not holder then return nil end
  local state, held = states.of(key), now - holder.since
  state.hold_time = has_line and math.ceil(0.8 * (state.hold_time or held) + 0.2 * held) or nil
  state.remembered = has_line and now + request.lease or nil
  return holder
end

return holders

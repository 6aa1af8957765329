-- The executions that have a lease on a key: a lock's holders, or a circuit's probe.
local leases = require('leases')
local request = require('request')
local states = require('states')

local now = request.now
local holders = {}

-- How many holders there are, and when the first lease ends.
function holders.count(state)
  local count, first_end = 0, request.NEVER
  if state.holders then
    for _, holder in pairs(state.holders) do
      local ends = leases.end_of(holder)
      if ends > now then count, first_end = count + 1, math.min(first_end, ends) end
    end
  end
  return count, first_end
end

function holders.find(key, token)
  local all = states.of(key).holders
  local holder = all and all[token]
  return holder and leases.end_of(holder) > now and holder or nil
end

function holders.add(key, starter, expire_after, grant)
  local state = states.edit(key)
  state.holders = state.holders or {}
  state.holders[starter.token] = leases.new(starter.since or now, starter.time_limit, expire_after)
  grant.leased = grant.leased or {}
  grant.leased[#grant.leased + 1] = key
end

-- Returns the lease, or nothing if it had ended.
function holders.remove(key, token)
  local holder = holders.find(key, token)
  if holder then states.edit(key).holders[token] = nil end
  return holder
end

return holders

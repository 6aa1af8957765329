-- Callers of `acquire` that sleep until their turn. Each has a reservation on a key, and what it reserves counts
-- as wanted by all who come later. A reservation lapses soon after its turn, in case the caller has been killed.
--
-- The sorted set `callers:<key>` has the reservations by ticket, each with `ticket`, `ends` and `costs` by rule.
-- The hash `reserved:<key>` has the sums of those costs. The key's state has `has_callers`.
local request = require('request')
local states = require('states')

local now, prefix = request.now, request.prefix
local MOST_READ = 10
local callers = {}

local function add_to_sums(key, costs, sign)
  for id, cost in pairs(costs) do redis.call('HINCRBYFLOAT', prefix .. 'reserved:' .. key, id, sign * cost) end
end

-- Returns whether any others are left.
local function remove(key, entry)
  redis.call('ZREM', prefix .. 'callers:' .. key, entry)
  local has_others = redis.call('EXISTS', prefix .. 'callers:' .. key) == 1
  if has_others then
    add_to_sums(key, cjson.decode(entry).costs, -1)
  else
    redis.call('DEL', prefix .. 'reserved:' .. key)
  end
  return has_others
end

-- What is reserved, by rule, and when the first reservation lapses. Nothing if there is none.
function callers.reserved(key)
  -- The bound keeps a script short after a process with many callers was killed.
  for _ = 1, 100 do
    local entry = redis.call('ZRANGE', prefix .. 'callers:' .. key, '0', '0')[1]
    if not entry then
      states.of(key).has_callers = nil
      return nil
    end
    local ends = cjson.decode(entry).ends
    if ends > now then
      local fields, sums = redis.call('HGETALL', prefix .. 'reserved:' .. key), {}
      for index = 1, #fields, 2 do sums[fields[index]] = math.max(0, tonumber(fields[index + 1])) end
      return sums, ends
    end
    remove(key, entry)
  end
end

-- What the callers with earlier tickets have reserved, by rule. Only the first few are read. Each of the rest is
-- taken to cost the least of those and this claim, since too high a guess would put off a caller whose turn it is.
function callers.reserved_before(claim, ticket)
  local name, sums, least = prefix .. 'callers:' .. claim.key, {}, {}
  if not callers.reserved(claim.key) then return nil end
  local entries = redis.call('ZRANGEBYSCORE', name, '-inf', ticket - 1, 'LIMIT', 0, MOST_READ)
  local unread = #entries == MOST_READ and redis.call('ZCOUNT', name, '-inf', ticket - 1) - MOST_READ or 0
  for _, rule in ipairs(claim.rules) do sums[rule.id], least[rule.id] = 0, rule.cost end
  for _, entry in ipairs(entries) do
    local reservation = cjson.decode(entry)
    for id in pairs(sums) do
      local cost = reservation.ends > now and reservation.costs[id] or 0
      sums[id], least[id] = sums[id] + cost, math.min(least[id], cost)
    end
  end
  for id in pairs(sums) do sums[id] = sums[id] + unread * least[id] end
  return sums
end

function callers.reserve(claim, ticket, ends)
  local key, state, costs = claim.key, states.edit(claim.key), {}
  for _, rule in ipairs(claim.rules) do costs[rule.id] = rule.cost end
  redis.call('ZADD', prefix .. 'callers:' .. key, ticket, cjson.encode({ticket = ticket, ends = ends, costs = costs}))
  add_to_sums(key, costs, 1)
  state.has_callers, state.remembered = true, math.max(state.remembered or 0, ends)
  -- These may be evicted, which would cost the callers their places and nothing more.
  redis.call('PEXPIRE', prefix .. 'callers:' .. key, state.remembered - now)
  redis.call('PEXPIRE', prefix .. 'reserved:' .. key, state.remembered - now)
end

function callers.withdraw(key, ticket)
  local entry = redis.call('ZRANGEBYSCORE', prefix .. 'callers:' .. key, ticket, ticket)[1]
  if entry and not remove(key, entry) then
    local state = states.shorten(key)
    state.has_callers, state.remembered = nil, state.observed and state.remembered
  end
end

return callers
